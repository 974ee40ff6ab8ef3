"""Two ways in which merging changes an answer although no operator works along the rows of the probes."""

import contextlib
import re
import time

from service.graph.files import Model
from service.graph.rows.flow import Layout
from service.graph.rows.observed import Doubt
from service.graph.walk import operator
from service.lab.probes import Prober, stack_rows
from service.runtime.agreement import COARSE_TOLERANCE, MERGED_TOLERANCE, first_disagreement
from service.runtime.session import SessionError
from service.tensors import Feeds
from service.verdict import Verdict

_REQUESTED_SHAPE = re.compile(r"requested shape:\{([-0-9,]+)\}")
_ROWS_AT_ONCE = 16
_SAMPLES_SECONDS = 2
# The samples stand for many more requests, some of which will round worse.
_MARGIN = 4


def require_whole_rows_at_any_size(prober: Prober, row: Feeds, row_inputs: tuple[str, ...]) -> None:
    """A Reshape to [-1, 4] refuses one row of 6, yet takes two such rows and mixes them."""
    for resized in prober.other_sizes(row):
        alone = _refused_shape(prober, resized)
        if alone is None or "-1" not in alone or "0" in alone:
            continue
        # A target that names the row count would differ now, and it cannot hide a remainder.
        if _refused_shape(prober, stack_rows([resized, resized], row_inputs)) in (None, alone):
            raise Doubt(f"at other sizes, a Reshape to [{', '.join(alone)}] would cut across rows")


def _refused_shape(prober: Prober, feeds: Feeds) -> list[str] | None:
    try:
        prober.run(feeds)
    except SessionError as error:
        if found := _REQUESTED_SHAPE.search(str(error)):
            return found[1].split(",")
    return None


def require_little_rounding(model: Model, verdict: Verdict, prober: Prober, outputs: list[Layout]) -> None:
    """Some kernels sum in another order for one row than for several, and terms that cancel magnify that."""
    rows, what = prober.sample_rows(), "the samples"
    tolerance = COARSE_TOLERANCE if verdict.computes_in_float16 else MERGED_TOLERANCE / _MARGIN
    if not rows and any(operator(node) == "ai.onnx.ml.LinearRegressor" for node in model.graph.node):
        # Its features are often unscaled, and nothing tells how large they are, so any difference may be too much.
        rows, tolerance = prober.variations(_ROWS_AT_ONCE), 0
        what = "large features; if yours are small, upload some as `samples`"
    deadline = time.monotonic() + _SAMPLES_SECONDS
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        batch = rows[start : start + _ROWS_AT_ONCE]
        # A sample that the model refuses says nothing of rounding.
        with contextlib.suppress(SessionError):
            together = prober.run(stack_rows(batch, prober.signature.row_inputs))
            for place, row in enumerate(batch):
                merged = [at.take_row(output, place, len(batch)) for at, output in zip(outputs, together, strict=True)]
                if output := first_disagreement(prober.outputs, prober.run(row), merged, tolerance):
                    raise Doubt(f"merged, the output {output[-80:]!r} rounds too differently on {what}")
        if time.monotonic() > deadline:
            return
