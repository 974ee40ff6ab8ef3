"""Validation, inside the child: load the model, find inputs that it answers, and decide on merging."""

import re
from pathlib import Path

from service.codecs.inputs import feeds_from_arrays
from service.codecs.npy import write_npz
from service.core.errors import Invalid, ServiceError, listing, quote
from service.core.tensors import Feeds, Signature
from service.graph import declared, files, size, traits, walk, weights
from service.graph.analysis import classes, lookups
from service.graph.analysis.guards import guarded
from service.graph.analysis.length_limits import find_length_limits
from service.graph.analysis.merging import Proven, decide_on_merging, unproven
from service.graph.analysis.output_sizes import least_output_sizes
from service.graph.analysis.padding import describe_padding, length_axes, prove_paddable
from service.graph.analysis.row_axes import RowsFirstSession
from service.graph.analysis.rows.observed import NotProven
from service.graph.analysis.rows.remedies import RAISE_MEMORY
from service.graph.analysis.sample_checks import check_samples
from service.graph.files import Model
from service.graph.opsets.downgrade import StandIns, downgrade_warning, for_runtime
from service.graph.probes import LOOP_PROBE_SECONDS, NoProbes, Prober, lacked_memory, probe_threads
from service.graph.skeleton import skeleton_of
from service.graph.sources import read_linked, read_samples, save, unfit_samples, weights_folder
from service.runtime.faults import tidy
from service.runtime.graph_size import has_more_nodes
from service.runtime.onnxruntime_sessions import VERSION, OrtSession, open_as_served
from service.runtime.session import Fault, SessionError
from service.schemas.analysis import Analysis
from service.schemas.jobs.job import Context
from service.schemas.jobs.validate import Validate, Validated

_UNKNOWN_OPERATOR = re.compile(
    r"No Op registered for (\S+)|(\S+?)\(-?\d+\) is not a registered function/op"
    r"|(?:Could not find an implementation|Failed to find kernel) for (\S+?)\(|(No opset import for domain '[^']*')"
)


def validate(job: Validate, context: Context[Validated]) -> Validated:
    return _Validation(job, context).perform()


class _Validation:
    def __init__(self, job: Validate, context: Context[Validated]) -> None:
        self._job, self._source = job, job.source
        self._context, self._scratch = context, context.scratch
        self._weights_folder = weights_folder(context.scratch, job.source)
        self._upload_warnings: list[str] = []
        self._stand_ins: StandIns | None = None

    def perform(self) -> Validated:
        context = self._context
        model, runnable, digests = self._prepare()
        session = self._load(runnable)
        signature = declared.with_declared_shapes(session.signature(), model)
        samples = self._read_samples(signature)
        analysis = unproven(signature)
        analysis.node_count = len(model.graph.node)
        with weights.unchecked_files(model):
            complaint = files.checker_complaint(model)
        if complaint:
            analysis.warnings.append(f"onnx's checker objects to the model: {tidy(complaint)}")
        if foreign := [spec.name for spec in signature.inputs + signature.outputs if not spec.is_supported]:
            analysis.warnings.append(f"{listing(foreign)} cannot be sent or received, because of their types")
        result = Validated(analysis=analysis, runnable=runnable.name, weights=digests, warnings=self._upload_warnings)
        result.known_inputs = self._job.known_results
        context.checkpoint(result)

        model = walk.inlined(model)
        _add_traits(analysis, model)
        if (copy := self._add_protections(analysis, model)) is not None:
            del session
            session = self._load(copy)
        loops = traits.has_loop(model)
        samples = check_samples(self._job, context, result, session, samples, loops)
        seconds = context.caps.probe_seconds
        context.limit_time(min(seconds, LOOP_PROBE_SECONDS) if loops and samples is None else seconds)
        prober = Prober(session, signature, samples)

        def keep(example: Feeds) -> None:
            analysis.example = save(write_npz(example), self._scratch).name
            analysis.warnings += prober.warnings
            if loops and samples is None:
                # The Loop has ended on made-up inputs, so the proof may take its usual time.
                context.limit_time(seconds)
            context.checkpoint(result)

        proven = decide_on_merging(model, analysis, prober, self._weights_folder, on_example=keep)
        result.running = None
        if proven is not None and length_axes(signature):
            analysis.padding_reason = "not paddable: the probes did not finish; raise `probe_timeout_s`"
            context.checkpoint(result)
            self._decide_on_padding(analysis, proven)
        context.checkpoint(result)
        analysis.length_limits = find_length_limits(model, signature, prober.example, self._weights_folder)
        if proven is not None and proven.why_unpaddable is None and probe_threads() > 1:
            context.checkpoint(result)
            analysis.threads_agree = self._agrees_on_one_thread(proven, copy or runnable)
        return result

    def _agrees_on_one_thread(self, proven: Proven, served: Path) -> bool:
        try:
            session = open_as_served(served, self._weights_folder, 1)
        except SessionError:
            return False
        return proven.rounding.holds_on(RowsFirstSession(session, proven.proof.axes))

    def _add_protections(self, analysis: Analysis, model: Model) -> Path | None:
        """Keeps one request from harming the others. Returns the guarded copy, if the model needs one."""
        skeleton = skeleton_of(model, self._weights_folder)
        analysis.output_sizes = least_output_sizes(skeleton.typed, traits.request_inputs(model))
        if (copy := guarded(model, skeleton)) is None:
            return None
        file = save(copy.SerializeToString(), self._scratch)
        analysis.guarded = file.name
        return file

    def _decide_on_padding(self, analysis: Analysis, proven: Proven) -> None:
        try:
            if proven.why_unpaddable:
                raise NotProven(proven.why_unpaddable)
            analysis.padding = padding = prove_paddable(analysis, proven, self._weights_folder)
            analysis.padding_reason = f"paddable: {describe_padding(padding)}"
        except NotProven as not_proven:
            analysis.padding_reason = f"not paddable: {not_proven}"
        except (NoProbes, SessionError) as error:
            analysis.padding_reason = f"not paddable: the probes failed: {error}"
            analysis.padding_reason += f"; {RAISE_MEMORY}" if lacked_memory(error) else ""

    def _prepare(self) -> tuple[Model, Path, dict[str, str]]:
        """Returns the model in a form that onnxruntime loads, its file, and its weights' digests."""
        source = self._source
        # Checked before parsing, since a node of two bytes takes hundreds once it is parsed.
        if has_more_nodes(source.model, size.MOST_NODES):
            raise size.too_many_nodes()
        model, was_text, matched = read_linked(source)
        size.require_bounded(model)
        if unused := sorted(set(source.weights) - set(matched.values())):
            self._upload_warnings.append(f"the model does not use the data files {listing(unused)}; they were dropped")
        found = {location: source.weights[name] for location, name in matched.items()}
        if (served := for_runtime(model, self._weights_folder)) is not model:
            # Kept out of the analysis, because a later check rebuilds that from the converted copy alone.
            self._upload_warnings.append(downgrade_warning(model, served))
            self._stand_ins = StandIns(model, served)
        # A stored model has been rewritten already, so its file is used as it is.
        is_rewritten = was_text or served is not model or any(where != file.name for where, file in found.items())
        runnable = save(served.SerializeToString(), self._scratch) if is_rewritten else source.model
        return served, runnable, {location: file.name for location, file in found.items()}

    def _load(self, runnable: Path) -> OrtSession:
        try:
            return open_as_served(runnable, self._weights_folder, probe_threads())
        except SessionError as error:
            raise _refusal(error, self._context.caps.memory_bytes, self._stand_ins) from None

    def _read_samples(self, signature: Signature) -> Feeds | None:
        if self._source.samples is None:
            return None
        arrays = read_samples(self._source.samples, self._context.caps.samples_bytes)
        try:
            return feeds_from_arrays(arrays, signature)
        except ServiceError as error:
            raise unfit_samples(error) from None


def _add_traits(analysis: Analysis, model: Model) -> None:
    analysis.draws_random_numbers = traits.draws_random_numbers(model)
    rounded = traits.rounded_to_float16(model)
    analysis.float16_outputs = [name for name in analysis.signature.output_names if name in rounded]
    analysis.signature = classes.with_classes(analysis.signature, model)
    analysis.cut_inputs = lookups.cut_inputs(model, analysis.signature)
    # The length of a string or a sequence is cost that a tensor's size does not show.
    only_numbers = all(spec.is_tensor and spec.dtype != "string" for spec in analysis.signature.inputs)
    analysis.steady_cost = only_numbers and traits.has_steady_cost(model)


def _refusal(error: SessionError, memory_bytes: int, stand_ins: StandIns | None) -> Invalid:
    text = str(error)
    if error.fault is Fault.OUT_OF_MEMORY:
        return Invalid(
            "admission_limit",
            f"loading the model needs over {memory_bytes // 2**20} MB of memory; "
            "make it smaller, or raise admission_memory_mb",
        )
    if unknown := _UNKNOWN_OPERATOR.search(text):
        name = next((group for group in unknown.groups()[:3] if group), None)
        if stand_ins is not None and name in stand_ins.added:
            return stand_ins.refusal(name)
        found = f"the operator {quote(name)} is unknown" if name else f"an operator is unknown ({text})"
        return Invalid(
            "unknown_operator",
            f"{found} to onnxruntime {VERSION}, at least for this opset and these types; "
            "export the model with standard ONNX operators",
        )
    if locale := re.search(r"Failed to construct locale with name:([\w.@-]+)", text):
        return Invalid(
            "invalid_model",
            f"the model's string operators need the locale {locale[1]}, which the server's host lacks; "
            "install it there (on Debian: `apt-get install locales-all`)",
        )
    if "only *guarantees* support" in text or "Unsupported model IR version" in text:
        detail = text[text.find("Opset ") :] if "Opset " in text else text
        return Invalid(
            "unsupported_opset",
            f"the model is newer than onnxruntime {VERSION} ({detail}); export it with an older opset",
        )
    return Invalid("invalid_model", f"onnxruntime cannot load the model ({text}); correct it and upload again")
