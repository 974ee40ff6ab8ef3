"""Compares a shared run with single runs of the same rows, for the search in `rounding.py`."""

import math
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from service.core.tensors import Feeds, Value, kind_of, widened
from service.graph.analysis.row_proof import RowProof
from service.graph.analysis.rows.flow import Layout
from service.graph.probes import stack_rows
from service.runtime.agreement import MERGED_TOLERANCE, agree, first_disagreement
from service.runtime.session import Session

# The probes stand for many more requests, some of which will round worse.
_MARGIN = 4


class Agreement(IntEnum):
    DIFFERENT = 0
    CLOSE = 1
    IDENTICAL = 2


class Sharing(NamedTuple):
    """How a shared run alters rows: `extend` pads a row's inputs, and `trim` cuts a named value back to the row."""

    extend: Callable[[Feeds], Feeds]
    trim: Callable[[str, Value, Feeds], Value]


class Case(NamedTuple):
    """A way to share a run, for rows of this one's shapes."""

    row: Feeds
    layouts: Mapping[str, Layout]
    sharing: Sharing
    rows: int
    # Where the shared run takes place, if not on the session of the single runs.
    session: Session | None = None


def compare(proof: RowProof, sums: Sequence[str], rows: Sequence[Feeds], case: Case) -> Agreement:
    """Judges the outputs, and the `sums` inside the graph. Raises SessionError if the model refuses the rows."""
    prober, names, sharing = proof.prober, proof.prober.outputs, case.sharing
    feeds = stack_rows([sharing.extend(row) for row in rows], prober.signature.row_inputs)

    def merged(name: str, value: Value) -> list[Value]:
        name = proof.raw_scores.get(name, name)
        parts = [[each] for each in value] if type(value) is list else case.layouts[name].by_row(value, len(rows))
        return [sharing.trim(name, each, rows[0]) for each in parts]

    alone = [prober.run(row) for row in rows]
    shared = (case.session or prober.session).run(names, feeds)
    served = [merged(name, value) for name, value in zip(names, shared, strict=True)]
    allowed = {name: _with_margin(proof.tolerances[name]) for name in names}
    is_identical = True
    for answer, *outputs in zip(alone, *served, strict=True):
        if first_disagreement(names, answer, outputs, allowed):
            return Agreement.DIFFERENT
        is_identical &= agree(answer, outputs, 0)
    inner = [name for name in sums if name not in names]
    apart = [proof.values(inner, row) | dict(zip(names, a, strict=True)) for row, a in zip(rows, alone, strict=True)]
    together = {name: merged(name, value) for name, value in proof.values(inner, feeds).items()}
    together |= dict(zip(names, served, strict=True))
    worst = max((_error([each[name] for each in apart], together[name]) for name in sums), default=0)
    if worst > MERGED_TOLERANCE / _MARGIN:
        return Agreement.DIFFERENT
    return Agreement.IDENTICAL if is_identical and not worst else Agreement.CLOSE


def _with_margin(tolerance: float) -> float:
    """Tightens the tolerance by the margin, except for float16, whose precision leaves no room for that."""
    return tolerance / _MARGIN if tolerance == MERGED_TOLERANCE else tolerance


def _error(alone: Sequence[Value], merged: Sequence[Value]) -> float:
    """Returns the largest difference, relative to each element's smallest magnitude among the rows (at least 1)."""
    if not isinstance(alone[0], np.ndarray) or kind_of(alone[0].dtype) != "f":
        return 0
    expected, found = (widened(np.array(each)).astype(float) for each in (alone, merged))
    if expected.shape != found.shape:
        return math.inf
    with np.errstate(all="ignore"):
        is_same = (expected == found) | (np.isnan(expected) & np.isnan(found))
        # An element that takes both signs can be zero.
        smallest = np.fmax(1, np.fmax(expected.min(axis=0), -expected.max(axis=0)))
        return float(np.nan_to_num(np.abs(expected - found) / smallest, nan=math.inf).max(initial=0, where=~is_same))
