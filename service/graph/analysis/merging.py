"""Decides whether requests may share a run. docs/proofs.md gives the checks and their reasons."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from service.codecs.inputs import feeds_from_arrays
from service.core.tensors import Feeds, Signature, widened
from service.graph import files, walk
from service.graph.analysis.bodies.names import with_unique_names
from service.graph.analysis.bodies.steering import Steering, variants
from service.graph.analysis.rounding import Rounding, describe_range
from service.graph.analysis.row_axes import other_row_axes
from service.graph.analysis.row_proof import FailsTogether, Probed, RowProof, always_fails
from service.graph.analysis.rows.nans import inputs_to_keep_finite
from service.graph.analysis.rows.observed import NotProven
from service.graph.analysis.rows.remedies import FREE_THE_BATCH, RAISE_MEMORY
from service.graph.files import Model
from service.graph.probes import NoProbes, Prober, lacked_memory, probe_threads
from service.graph.sources import read_samples, weights_folder
from service.graph.traits import has_training_dropout
from service.runtime.onnxruntime_sessions import open_as_served
from service.runtime.session import SessionError
from service.schemas.analysis import Analysis, RowAxes, Shapes
from service.schemas.jobs.job import Context
from service.schemas.jobs.validate import UNMERGED_HINT, ProveShapes

# Products of a few such numbers stay finite, so that no difference of two infinities makes a NaN.
_LARGEST_WITHOUT_OVERFLOW = 2.0**24


class Proven(NamedTuple):
    """The reason why merging is safe, and the results that the proof of padding builds on."""

    reason: str
    proof: RowProof
    rounding: Rounding
    # Set unless the proof's graph computes what the model does for every request, which the proof of padding needs.
    why_unpaddable: str | None


class _Variant(NamedTuple):
    """The model with one combination of the branches that a request's values can choose, and its proof."""

    model: Model
    proof: RowProof
    is_forced: bool


class _Findings(NamedTuple):
    """Which requests may share a run of one variant."""

    values: int
    output_axes: dict[str, int]
    # The limits that rounding sets, and those together with the limits against NaN.
    rounded: dict[str, list[float]]
    largest: dict[str, list[float]]
    most_row_size: int | None
    # The reason, if the proof does not hold at all sizes.
    equal_sizes: list[list[tuple[str, int]]] | str
    resizable: Sequence[str]


def unproven(signature: Signature) -> Analysis:
    """Returns the most cautious analysis, which is the result if the child process crashes during the proofs."""
    reason = "the probes did not finish"
    return Analysis(
        signature=signature, mergeable=False, reason=reason, draws_random_numbers=False, steady_cost=False, warnings=[]
    )


def decide_on_merging(
    model: Model, analysis: Analysis, prober: Prober, folder: Path, on_example: Callable[[Feeds], None] = lambda _: None
) -> Proven | None:
    """Runs the whole proof on a model whose functions are inlined, and writes its outcome and reason in the analysis.

    `on_example` receives the first inputs that the model answers. Returns None if requests may not share a run.
    """
    try:
        on_example(prober.find_example())
        _require_batch_axis(model, analysis)
        proven = _prove_on_some_axis(_named_apart(model), analysis, prober, folder)
    except NotProven as not_proven:
        analysis.reason = "; ".join(filter(None, (str(not_proven), not_proven.remedy)))
    except (NoProbes, SessionError) as error:
        analysis.reason = f"the probes failed: {error}"
        hint = UNMERGED_HINT
        if lacked_memory(error):
            analysis.reason, hint = f"{analysis.reason}; {RAISE_MEMORY}", f"it is served unmerged; {RAISE_MEMORY}"
        elif all(spec.is_tensor and spec.is_supported for spec in analysis.signature.required):
            analysis.reason += "; upload real inputs as `samples`"
        analysis.warnings.append(f"the model's probes failed ({error}), so {hint}")
    else:
        analysis.mergeable, analysis.reason = True, proven.reason
        return proven
    return None


def prove_shapes(job: ProveShapes, context: Context[list[bool]]) -> list[bool]:
    """Repeats the proof for shapes that callers have sent."""
    source, signature, folder = job.source, job.analysis.signature, weights_folder(context.scratch, job.source)
    assert job.analysis.row_axes is not None
    axes, limit = job.analysis.row_axes.inputs, context.caps.samples_bytes
    samples = feeds_from_arrays(read_samples(source.samples, limit), signature) if source.samples else None
    prober = Prober(open_as_served(source.model, folder, probe_threads()), signature, samples)
    model = _named_apart(walk.inlined(files.read_model(source.model)[0]))
    found = list(_variants(model, prober, axes, folder))
    proven = []
    for shapes in job.shapes:
        proven.append(all(_holds_at(shapes, variant, job.analysis, folder) for variant in found))
        # The next shape may use up the time or the memory.
        context.checkpoint(proven)
    return proven


def _holds_at(shapes: Shapes, variant: _Variant, analysis: Analysis, folder: Path) -> bool:
    proof, rows = variant.proof, variant.proof.rows_at(shapes)
    if proof.holds_for(rows):
        return True
    if not proof.flat.branches:
        return False
    prober = Prober(proof.prober.session, proof.prober.signature, None)
    try:
        if not prober.answers(rows[0]):
            # One branch may need another length than the next, and must not keep that one from merging.
            return variant.is_forced and always_fails(variant.model, prober, rows, proof.axes, folder)
        # These shapes may take other branches than the example, so all that was found for that must hold again.
        found, _ = _examine(RowProof.of(variant.model, prober, rows, proof.axes, folder), analysis.signature)
    except (NotProven, SessionError):
        return False
    is_within = _narrowest([found.largest, analysis.largest]) == _narrowest([analysis.largest])
    return is_within and analysis.row_axes is not None and found.output_axes == analysis.row_axes.outputs


def _named_apart(model: Model) -> Model:
    return with_unique_names(model) if walk.has_bodies(model) else model


def _require_batch_axis(model: Model, analysis: Analysis) -> None:
    signature = analysis.signature
    if analysis.draws_random_numbers:
        remedy = "if any draw will do and its rows are independent, set `batching` to force"
        if has_training_dropout(model):
            remedy = "export it in evaluation mode, or take out its Dropout with the edit `remove_node`"
        raise NotProven("the graph draws random numbers", remedy)
    if unknown := [spec.name for spec in signature.required if spec.shape is None]:
        raise NotProven(
            f"the input {unknown[0][-80:]!r} declares no shape, so it has no known batch axis",
            "declare one with the edit `set_input_shapes`",
        )
    if not other_row_axes(signature):
        _require_free_first_axis(signature)


def _require_free_first_axis(signature: Signature) -> None:
    if signature.fixed_at_one_row:
        raise NotProven("the batch size is fixed at one row, so rows run one by one", FREE_THE_BATCH)
    if not signature.row_inputs:
        has_axis = any(spec.is_tensor and spec.shape for spec in signature.required)
        raise NotProven("no input has a free first dimension", FREE_THE_BATCH if has_axis else None)


def _prove_on_some_axis(model: Model, analysis: Analysis, prober: Prober, folder: Path) -> Proven:
    """Records in the analysis which requests may share a run. Raises NotProven with the reason if none may."""
    signature = analysis.signature
    try:
        _require_free_first_axis(signature)
        return _prove(analysis, _variants(model, prober, dict.fromkeys(signature.row_inputs, 0), folder))
    except (NotProven, NoProbes, SessionError) as error:
        # Its traceback would keep a session and every value of the probes alive through the next proof.
        failure = error.with_traceback(None)
    refusals = []
    for axes in other_row_axes(signature):
        name, axis = next(item for item in axes.items() if item[1])
        where = f"with the rows on axis {axis} of {name[-80:]!r}"
        try:
            proven = _prove(analysis, _variants(model, prober, axes, folder))
            return proven._replace(reason=f"{where}, {proven.reason}")
        except (FailsTogether, NoProbes, SessionError):
            continue
        except NotProven as not_proven:
            refusals.append(NotProven(f"{where}, {not_proven}", not_proven.remedy))
    raise refusals[0] if refusals and not signature.fixed_at_one_row else failure


def _variants(model: Model, prober: Prober, axes: dict[str, int], folder: Path) -> Iterator[_Variant]:
    """`prober` takes the inputs as the model does."""
    inputs, models = [spec.name for spec in prober.signature.required], iter([model])
    if walk.has_bodies(model):
        Steering(model).require_apart_from(axes)
        models = variants(model, inputs)
    for each in models:
        own = prober if each is model else prober.on(open_as_served(each.SerializeToString(), folder, probe_threads()))
        if any(axes.values()) or not own.example:
            own = own.along(axes)
            own.find_example()
        yield _Variant(each, RowProof.of(each, own, own.distinct_rows(), axes, folder), each is not model)


def _prove(analysis: Analysis, all_variants: Iterable[_Variant]) -> Proven:
    """A request may take any of the variants, so it shares a run only if all of them allow that."""
    findings = []
    for variant in all_variants:
        found, rounding = _examine(variant.proof, analysis.signature)
        findings.append(found)
    if any(each.output_axes != found.output_axes for each in findings):
        raise NotProven("its branches give the rows of an output on different axes")
    count = max(each.values for each in findings)
    reasons = [f"each row's results stay its own in all {count} values that depend on the rows"]
    groups: list[list[tuple[str, int]]] = []
    for each in findings:
        if isinstance(each.equal_sizes, str):
            reasons.append(f"each new shape is checked before it shares a run, since {each.equal_sizes}")
            break
        groups += [group for group in each.equal_sizes if group not in groups]
    else:
        analysis.equal_sizes = groups
    analysis.largest = _narrowest(each.largest for each in findings)
    if rounded := _narrowest(each.rounded for each in findings):
        reasons.append(describe_range(rounded))
    if (most := min(filter(None, (each.most_row_size for each in findings)), default=None)) is not None:
        analysis.most_row_size = most
        reasons.append(f"rows of over {most} values may round too differently, so they run alone")
    analysis.row_axes = RowAxes(inputs=variant.proof.axes, outputs=found.output_axes)
    return Proven("; ".join(reasons), variant.proof, rounding, _why_unpaddable(variant, found, analysis))


def _why_unpaddable(variant: _Variant, found: _Findings, analysis: Analysis) -> str | None:
    flat = variant.proof.flat
    if flat.loops:
        return f"padding is not followed through {walk.label(next(iter(flat.loops.values())).node)}"
    if variant.is_forced:
        return "padding is not followed through an If whose branch a request chooses"
    if flat.branches and analysis.equal_sizes is None:
        return "at other lengths, the body of the If that runs may be another"
    if found.resizable:
        # That proof reads every size but the length from its probes.
        return (
            f"an input's values may set the shape of {found.resizable[0][-80:]!r}; "
            "export the model with a constant for that input"
        )
    return None


def _examine(proof: RowProof, signature: Signature) -> tuple[_Findings, Rounding]:
    probed, example = proof.follow(proof.rows), proof.rows[0]
    are_loops_identical = proof.require_own_values(proof.rows, probed)
    layouts = probed.layouts
    finite = inputs_to_keep_finite(proof.flat, example, layouts, probed.observations)
    rounding = Rounding(proof, probed)
    rounded = rounding.of_merging()
    if proof.flat.loops and (rounded or rounding.differs or not are_loops_identical):
        rounded |= _probed_trip_counts(proof, probed)
    largest = _narrowest([rounded, {name: [_LARGEST_WITHOUT_OVERFLOW] for name in finite}])
    try:
        equal_sizes: list[list[tuple[str, int]]] | str = proof.equal_sizes(probed, signature)
    except NotProven as not_proven:
        equal_sizes = str(not_proven)
    elsewhere = {name: layouts[name].axis for name in proof.prober.outputs if layouts[name].axis}
    count = len(layouts) - len(probed.numbered)
    most_row_size = rounding.most_row_size
    return _Findings(count, elsewhere, rounded, largest, most_row_size, equal_sizes, probed.resizable), rounding


def _probed_trip_counts(proof: RowProof, probed: Probed) -> dict[str, list[float]]:
    """Differences in rounding can grow with each iteration, so no request may ask for more than were probed."""
    shared = {name: value for name, value in proof.rows[0].items() if name not in proof.axes}
    steering = Steering(proof.model, probed.resizable)
    steering.require_rising_trip_counts(shared)
    values = {name: widened(shared[name]) for name in steering.of_trip_counts().intersection(shared)}
    return {name: [float(np.abs(value.astype(float)).max(initial=0))] for name, value in values.items()}


def _narrowest(limits: Iterable[Mapping[str, list[float]]]) -> dict[str, list[float]]:
    """Combines limits on magnitudes, each of which is one number for an input or one for each of its features."""
    found: dict[str, list[float]] = {}
    for each in limits:
        for name, largest in each.items():
            least = np.minimum(found.get(name, largest), largest).tolist()
            found[name] = least[:1] if len(set(least)) == 1 else least
    return found
