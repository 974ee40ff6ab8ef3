"""The job that runs a model or compares two."""

import signal
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from service.core.errors import DeadlinePassed, Invalid, ServiceError, TooLarge
from service.schemas.jobs.job import Caps, Crash, Job, Source
from service.schemas.tasks import TaskPlan

# The request's raw body. The child parses it, since that would take the serving process too long.
REQUEST_FILE = "request"
REPLY_FILE = "reply.json"
OUTPUTS_FILE = "outputs.npz"
STEPS_FILE = "steps.npz"


class Subject(Source):
    """A model to run, with the settings of its version."""

    name: str
    version: int | None = None
    state: dict[str, str] = Field(default_factory=dict)
    # The card that `gpu` means. Without an id, it is the provider's first usable one.
    provider: str = "auto"
    gpu: int | None = None
    gpu_memory_mb: int | None = None
    reduced_precision: bool = False


@dataclass(frozen=True)
class Preparation:
    """What a version needs to make its inputs from texts, images or a table."""

    plan: TaskPlan = field(default_factory=TaskPlan)
    tokenizer: Path | None = None
    columns: tuple[str, ...] = ()


class Outcome(BaseModel):
    """What the headers of an npz say."""

    device: str
    failures: int
    warnings: list[str]


@dataclass
class Run(Job[Outcome]):
    """Runs one subject, or compares two. The request is in the scratch folder, and so are the results afterwards."""

    function = "service.graph.trace.running:perform"
    queue = "runs"
    timeout = "run_timeout_s"
    is_background = True
    # Each model is loaded twice: as it is served, and unoptimized.
    copies = 2

    subjects: list[Subject]
    # `npz` is a reply in that form alone: the steps if the request asks for them, and else the outputs.
    results: set[Literal["json", "outputs", "steps", "npz"]]
    media_type: str = ""
    query: str = ""
    # About the inputs, for the reply.
    warnings: tuple[str, ...] = ()
    preparation: Preparation = field(default_factory=Preparation)

    @property
    def model_bytes(self) -> int:
        return sum(subject.size for subject in self.subjects)

    def failure(self, crash: Crash) -> ServiceError:
        if crash.timed_out:
            message = f"the run took over {crash.caps.load_seconds:g} s; send less, or raise run_timeout_s"
            return DeadlinePassed("deadline_exceeded", message)
        if crash.status == -signal.SIGKILL:
            return out_of_memory(crash.caps)
        return Invalid("run_failed", "the run crashed; check the inputs, and that the model runs in onnxruntime")


def out_of_memory(caps: Caps) -> TooLarge:
    remedy = "send smaller inputs, or raise admission_memory_mb"
    return TooLarge("run_too_large", f"the run needs over {caps.memory_bytes // 2**20} MB of memory; {remedy}")
