"""Decides whether requests may share a run. docs/architecture.md gives the checks and their reasons."""

from pathlib import Path

import numpy as np

from service.graph.files import Model
from service.graph.rows.flow import follow_rows
from service.graph.rows.observed import Doubt, Observations, expose
from service.lab.probes import NoProbes, Prober, stack_rows
from service.lab.row_axes import from_first_axis, other_row_axes
from service.lab.stress import require_little_rounding, require_whole_rows_at_any_size
from service.runtime.agreement import COARSE_TOLERANCE, MERGED_TOLERANCE, agree, first_disagreement
from service.runtime.onnxruntime_sessions import open_as_written
from service.runtime.session import Fault, SessionError
from service.tensors import Feeds, Signature, Value
from service.verdict import RowAxes, Verdict

# Which of the three distinct rows each probe holds. The compared ones change places and neighbours.
_BATCHES = ((0, 1, 2), (2, 0))
# Row 1 is only a neighbour: its values are so large that its own rounding would pass the tolerance.
_COMPARED_ROWS = (0, 2)


class _FailsTogether(Doubt):
    """As happens when an axis is wrongly taken for the rows."""


def require_batch_axis(verdict: Verdict) -> None:
    signature = verdict.signature
    if verdict.draws_random_numbers:
        raise Doubt("the graph draws random numbers")
    if unknown := [spec.name for spec in signature.required if spec.shape is None]:
        raise Doubt(f"the input {unknown[0][-80:]!r} declares no shape, so it has no known batch axis")
    if not other_row_axes(signature):
        _require_free_first_axis(signature)


def _require_free_first_axis(signature: Signature) -> None:
    if signature.fixed_at_one_row:
        raise Doubt("the batch size is fixed at one row, so rows run one by one")
    if not signature.row_inputs:
        raise Doubt("no input has a free first dimension")


def prove_mergeable(model: Model, verdict: Verdict, prober: Prober, weights_folder: Path, threads: int) -> str:
    """The reason why merging is safe; sets the verdict's `row_axes`. Raises Doubt with the reason why it may not be."""
    signature = verdict.signature
    try:
        _require_free_first_axis(signature)
        return _prove(model, verdict, prober, dict.fromkeys(signature.row_inputs, 0), weights_folder, threads)
    except (Doubt, NoProbes, SessionError) as error:
        # Its traceback would keep a session and every value of the probes alive through the next proof.
        failure = error.with_traceback(None)
    doubts = []
    for axes in other_row_axes(signature):
        name, axis = next(item for item in axes.items() if item[1])
        where = f"with the rows on axis {axis} of {name[-80:]!r}"
        try:
            turned = prober.along(axes)
            turned.find_example()
            return f"{where}, {_prove(model, verdict, turned, axes, weights_folder, threads)}"
        except (_FailsTogether, NoProbes, SessionError):
            continue
        except Doubt as doubt:
            doubts.append(f"{where}, {doubt}")
    if doubts and not signature.fixed_at_one_row:
        raise Doubt(doubts[0])
    raise failure


def _prove(
    model: Model, verdict: Verdict, prober: Prober, axes: dict[str, int], weights_folder: Path, threads: int
) -> str:
    """The prober's inputs have their rows first, and the model has them on `axes`."""
    signature = prober.signature
    tolerance = COARSE_TOLERANCE if verdict.computes_in_float16 else MERGED_TOLERANCE
    rows = prober.distinct_rows()
    batches = {batch: stack_rows([rows[row] for row in batch], signature.row_inputs) for batch in _BATCHES}
    served = {batch: _run_together(prober, feeds) for batch, feeds in batches.items()}

    exposed = expose(model, rows[0])
    session = open_as_written(exposed.serialized, weights_folder, threads)

    def values(names: list[str], feeds: Feeds) -> dict[str, Value]:
        return dict(zip(names, session.run(names, from_first_axis(feeds, axes)), strict=True)) if names else {}

    fixed = values(exposed.fixed, rows[0])
    together = {batch: values(exposed.varying, feeds) for batch, feeds in batches.items()}
    observations = Observations()
    observations.add(1, fixed | values(exposed.varying, rows[0]), exposed.weight_shapes)
    for batch, found in together.items():
        observations.add(len(batch), fixed | found, exposed.weight_shapes)
    shared_inputs = set(rows[0]) - set(signature.row_inputs)
    layouts = follow_rows(model, axes, shared_inputs, observations)
    outputs = [layouts[name] for name in prober.outputs]

    for row in _COMPARED_ROWS:
        alone, answer = values(exposed.varying, rows[row]), prober.run(rows[row])
        for batch in _BATCHES:
            place = (batch.index(row), len(batch))
            for name, layout in layouts.items():
                # Rounding follows the size of a whole intermediate value, not of each element.
                if not agree(
                    alone[name], layout.take_row(together[batch][name], *place), tolerance, largest(alone[name])
                ):
                    raise _changed("the value", name)
            # The outputs as they will be served, with onnxruntime's fusions, and to the promised tolerance.
            merged = [at.take_row(output, *place) for at, output in zip(outputs, served[batch], strict=True)]
            if output := first_disagreement(prober.outputs, answer, merged, tolerance):
                raise _changed("the output", output)
    require_whole_rows_at_any_size(prober, rows[0], signature.row_inputs)
    require_little_rounding(model, verdict, prober, outputs)
    elsewhere = {name: layouts[name].axis for name in prober.outputs if layouts[name].axis}
    verdict.row_axes = RowAxes(inputs=axes, outputs=elsewhere)
    return f"each row's results stay its own in all {len(layouts)} values that depend on the rows"


def _run_together(prober: Prober, feeds: Feeds) -> list[Value]:
    try:
        return prober.run(feeds)
    except SessionError as error:
        if error.fault is not Fault.MODEL:
            raise
        raise _FailsTogether(f"rows that run alone fail together: {error}") from None


def largest(value: Value) -> float:
    if not isinstance(value, np.ndarray) or value.dtype.kind != "f":
        return 1
    return float(np.abs(value).max(initial=1, where=np.isfinite(value)))


def _changed(role: str, name: str) -> Doubt:
    return Doubt(f"{role} {name[-80:]!r} of a row changes with its neighbours")
