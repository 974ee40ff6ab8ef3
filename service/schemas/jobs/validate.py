"""The jobs that validate a model, and find out how it may be served."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, TypeAlias

from pydantic import BaseModel

from service.core.errors import Invalid
from service.schemas.analysis import Analysis, Shapes
from service.schemas.gpu_copy import CopyRequest, GpuCopy
from service.schemas.jobs.job import Crash, Job, Source

UNMERGED_HINT = "it is served unmerged; uploading real inputs as `samples` would help"

# The first and last row of the samples that one request held. None is the samples as they came.
Part: TypeAlias = tuple[int, int] | None


class KnownInputs(BaseModel):
    """An npz of another version's inputs."""

    file: Path
    # Whether the inputs were generated. If not, they are that version's samples.
    is_made_up: bool = False
    # Whether they become the model's own samples, if it answers any.
    is_inheritable: bool = False


class Failure(BaseModel):
    part: Part
    reason: str

    def __str__(self) -> str:
        if self.part is None:
            return f"on all rows at once, {self.reason}"
        first, last = self.part
        return f"on row {first}, {self.reason}" if first == last else f"on rows {first} to {last}, {self.reason}"


class SampleResults(BaseModel):
    answered: list[Part] = []
    failed: list[Failure] = []
    # Why no part can be answered.
    fatal: str | None = None

    @property
    def is_clean(self) -> bool:
        return self.fatal is None and not self.failed

    def failure_among(self, parts: list[Part]) -> str | None:
        """Describes the first failure among the parts that another version answers, whole or row by row."""
        rows = {(row, row) for first, last in filter(None, parts) for row in range(first, last + 1)}
        for known in (rows, set(parts)):
            if failure := next((each for each in self.failed if each.part in known), None):
                return str(failure)
        return self.fatal if parts else None


def samples_failed(failure: str) -> Invalid:
    return Invalid(
        "samples_failed", f"the model answers none of its samples: {failure}; correct the model, or the samples"
    )


class Validated(BaseModel):
    """New files are in the scratch folder, and are named by digest."""

    analysis: Analysis
    # The digest of the file to load, which may be the upload itself.
    runnable: str
    # The digest of the file for each location.
    weights: dict[str, str]
    # Warnings about this upload. Those about the model are in the analysis.
    warnings: list[str]
    known_inputs: SampleResults | None = None
    # The digest of the samples that the model has taken over.
    inherited_samples: str | None = None
    # The current stage, which a crash is blamed on. None once merging is decided, which no later crash undoes.
    running: Literal["probes", "samples", "known_inputs"] | None = "probes"


@dataclass
class Validate(Job[Validated]):
    """Loads a model, runs it, and analyses it. A failed load raises, and so do failed samples."""

    function = "service.graph.analysis.validation:validate"

    source: Source
    known_inputs: KnownInputs | None = None
    # A stored version must go on loading, even if it fails on its samples.
    is_stored: bool = False
    # The results for known inputs that crashed an earlier attempt.
    known_results: SampleResults | None = None

    def salvage(self, partial: Validated, crash: Crash) -> "Validated | Validate":
        analysis = partial.analysis
        if partial.running == "known_inputs":
            # A crash on another version's inputs must not lose this version's analysis, so try again without them.
            return replace(self, known_inputs=None, known_results=SampleResults(fatal=_unanswered(crash)))
        # A model of steady cost is only slow, and may be meant for a GPU.
        if partial.running == "samples" and not (crash.timed_out and analysis.steady_cost):
            raise samples_failed(_unanswered(crash))
        if partial.running is not None:
            cause = "ran past their time limit" if crash.timed_out else "crashed or ran out of memory"
            setting = "probe_timeout_s" if crash.timed_out else "admission_memory_mb"
            analysis.reason = f"the probes {cause}; upload real inputs as `samples`, or raise {setting}"
            analysis.warnings.append(f"the model's probes {cause}, so {UNMERGED_HINT}")
        return partial


@dataclass
class LocateWeights(Job[list[str]]):
    """Lists the weights files that a model names."""

    function = "service.graph.sources:locate_weights"

    source: Source


@dataclass
class TryInputs(Job[SampleResults]):
    """Runs a version's served file on another version's inputs."""

    function = "service.graph.analysis.sample_checks:try_inputs"

    source: Source
    known_inputs: KnownInputs

    def salvage(self, partial: SampleResults, crash: Crash) -> SampleResults:
        return SampleResults(fatal=_unanswered(crash))


@dataclass
class ProveShapes(Job[list[bool]]):
    """Proves for each shape whether its requests may share a run. After a crash, the list of results is shorter."""

    function = "service.graph.analysis.merging:prove_shapes"
    queue = "shape_proofs"
    timeout = "probe_timeout_s"
    is_background = True
    copies = 2

    source: Source
    analysis: Analysis
    shapes: list[Shapes]


@dataclass
class CopyForGpu(Job[GpuCopy]):
    """Rewrites a served file for a GPU. The copy is in the scratch folder, under that file's name."""

    function = "service.graph.gpu.job:copy_for_gpu"
    queue = "gpu_copies"
    copies = 2

    source: Source
    request: CopyRequest


def _unanswered(crash: Crash) -> str:
    if crash.timed_out:
        return "the run did not end within the time to probe"
    return "the run crashed, or ran out of memory"
