"""Records a model's answers before an approximation, and measures how far the result is from them."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from service.core.errors import Invalid, quote
from service.core.tensors import Feeds, Tensor, Value, kind_of
from service.graph.draft.draft import Draft
from service.graph.edits.precision.ranges import Ranges, report_ranges, report_tokens
from service.graph.edits.trial import MADE_UP_CASES, Cases, Trial, differences
from service.graph.edits.verifying import repeatable_trial, telling_cases, unverified
from service.graph.probes import NoProbes
from service.runtime.session import SessionError
from service.schemas.comparison import Difference
from service.schemas.edits import Verified, refused

_MOST_OUTPUTS_LISTED = 8
# The default tolerances.
_MOST_LABELS_CHANGED = 0.05
_MOST_RELATIVE_ERROR = 0.05
# An embedding is read by its direction, and this leaves a cosine of 0.99. 8-bit weights cost MiniLM 12%.
MOST_EMBEDDING_ERROR = 0.15
_NARROWEST_EMBEDDING = 128
# Scores that lie closer than this share of their row's range are tied.
_NEAR_TIE = 0.05
# With fewer cases, a single near-tie would exceed the default tolerance.
_MADE_UP_CASES_TO_JUDGE = 64
# Smoothing looks at this many tokens of each value, from this many rows of the samples.
_MOST_TOKENS = 512
_MOST_ROWS_FOR_TOKENS = 64
_INSTEAD = "state a `tolerance`, or leave out `activate` and move the alias once you have tried the version"


class Baseline:
    def __init__(
        self,
        draft: Draft,
        edit: Verified,
        samples: Mapping[str, Tensor] | None,
        scratch: Path,
        has_default_tolerance: bool = False,
    ) -> None:
        self._has_default_tolerance = has_default_tolerance
        self._draft = draft
        self._edit = edit
        self._scratch = scratch
        self._cases: Cases | None = None
        self._row_inputs: Sequence[str] = ()
        # Why no error can be measured.
        self._obstacle = ""
        try:
            made_up = _MADE_UP_CASES_TO_JUDGE if has_default_tolerance else MADE_UP_CASES
            trial, self._cases = telling_cases(draft, samples, scratch, made_up)
            self._row_inputs = trial.signature.row_inputs or [
                spec.name for spec in trial.signature.required if spec.shape
            ]
        except (NoProbes, SessionError) as error:
            self._obstacle = str(error)

    @property
    def is_measured(self) -> bool:
        return self._cases is not None

    @property
    def has_samples(self) -> bool:
        return self._cases is not None and self._cases.source == "samples"

    @property
    def sample_rows(self) -> int:
        if self._cases is None or not self.has_samples:
            return 0
        return sum(len(feeds[name]) for feeds in self._cases.feeds for name in self._row_inputs[:1])

    def ranges(self, names: Sequence[str]) -> Ranges:
        """Returns the range over all cases of each named value that stays finite."""
        if self._cases is None or not names:
            return {}
        reporting = self._draft.copy()
        reports = report_ranges(reporting, names)
        try:
            answers = Trial.of(reporting, self._scratch).answers(self._cases.feeds)
        except SessionError as error:
            raise _unmeasured(error) from None
        ends = {name: _floats([answer[end] for answer in answers for end in reports[name]]) for name in names}
        return {name: (float(seen.min()), float(seen.max())) for name, seen in ends.items() if np.isfinite(seen).all()}

    def tokens(self, widths: Mapping[str, int]) -> dict[str, Tensor]:
        """Returns some of the vectors along the last axis of each named value."""
        if self._cases is None or not widths:
            return {}
        reporting = self._draft.copy()
        reports = report_tokens(reporting, widths)
        # The first cases are the same with and without `activate`, and so the result is too.
        cases = self._cases.feeds[:MADE_UP_CASES]
        try:
            trial = repeatable_trial(reporting, self._scratch)
            # Every value of a run is held at once, so single rows are tried first.
            with contextlib.suppress(SessionError):
                return _tokens(trial, (self.has_samples and self._single_rows(self._cases)) or cases, reports)
            return _tokens(trial, cases, reports)
        except SessionError as error:
            raise _unmeasured(error) from None

    def _single_rows(self, cases: Cases) -> list[Feeds]:
        rows = [
            feeds | {name: feeds[name][row : row + 1] for name in self._row_inputs}
            for feeds in cases.feeds
            for row in range(min((len(feeds[name]) for name in self._row_inputs), default=0))
        ]
        return [rows[index] for index in _spread(len(rows), _MOST_ROWS_FOR_TOKENS)]

    def judge(
        self, result: Draft, step: str, tolerance: float | None, remedy: str, ruinous: float | None = None
    ) -> str:
        """Returns a sentence that states the error. Raises if it exceeds `tolerance`.

        With `ruinous`, the default tolerance applies too, and that is the limit on an embedding's relative error.
        """
        if self._cases is None:
            if tolerance is not None:
                raise refused(f"`tolerance` cannot be checked ({self._obstacle}); send samples with the edit")
            return f"{step}: {unverified(self._edit, self._obstacle)}"
        try:
            answers = repeatable_trial(result, self._scratch).answers(self._cases.feeds)
        except SessionError as error:
            raise refused(f"onnxruntime cannot run the result of {step} ({error}); {remedy}") from None
        inputs = "the samples" if self.has_samples else "made-up inputs"
        found = differences(self._cases.answers, answers)
        for name, difference in found.items():
            before, after = (_floats([answer[name] for answer in side]) for side in (self._cases.answers, answers))
            change = f"on {inputs}, {step} {_change(name, difference)}"
            if _has_new_non_finite(before, after):
                raise _exceeded(f"on {inputs}, {step} puts NaN or infinity into the output {quote(name)}; {remedy}")
            if tolerance is not None and _error(difference) > tolerance:
                raise _exceeded(f"{change}, which is past the tolerance of {tolerance:g}; raise it, or {remedy}")
            pairs = [(old[name], new[name]) for old, new in zip(self._cases.answers, answers, strict=True)]
            if ruinous and (excess := _past_default(difference, before, after, pairs, ruinous)) is not None:
                raise _exceeded(f"{change}{excess}; {remedy}")
            if self._has_default_tolerance and (excess := _past_default(difference, before, after, pairs)) is not None:
                raise _exceeded(
                    f"{change}{excess}, which is past the default tolerance of an edit "
                    f"that is activated; {remedy}, {_INSTEAD}"
                )
        worst = sorted(found, key=lambda name: -_error(found[name]))[:_MOST_OUTPUTS_LISTED]
        caveat = "" if self.has_samples else "; the version has no samples that it answers, and real inputs may differ"
        return f"on {inputs}, {step} {' and '.join(_change(name, found[name]) for name in worst)}{caveat}"


def _tokens(trial: Trial, cases: Sequence[Feeds], reports: Mapping[str, str]) -> dict[str, Tensor]:
    found: dict[str, list[Tensor]] = {name: [] for name in reports}
    for feeds in cases:
        (answer,) = trial.answers([feeds])
        for name, report in reports.items():
            matrix = np.asarray(answer[report])
            found[name].append(matrix[_spread(len(matrix), _MOST_TOKENS // len(cases))])
    return {name: np.concatenate(parts) for name, parts in found.items()}


def _spread(count: int, most: int) -> list[int]:
    """Up to `most` of `count` indices, evenly apart."""
    return [index * count // min(count, most) for index in range(min(count, most))]


def _unmeasured(error: SessionError) -> Invalid:
    return refused(f"the model's values could not be measured ({error}); leave this edit out")


def _exceeded(message: str) -> Invalid:
    return Invalid("tolerance_exceeded", message)


def _error(difference: Difference) -> float:
    """Returns the error that a tolerance limits: the largest difference of floats, or else the share that differs."""
    if difference.reason is not None:
        return math.inf
    if difference.is_float:
        return difference.max_abs_diff or 0
    return difference.mismatches / max(difference.elements, 1)


def _change(name: str, difference: Difference) -> str:
    if difference.reason is not None:
        return f"changes the form of the output {quote(name)} ({difference.reason})"
    if difference.is_float:
        return f"moves the output {quote(name)} by up to {_error(difference):.3g}"
    count = f"{difference.mismatches} of {difference.elements} elements"
    return f"changes {count} of the output {quote(name)} (a share of {_error(difference):.3g})"


def _has_new_non_finite(before: Tensor, after: Tensor) -> bool:
    if before.shape != after.shape:
        return bool(np.isfinite(before).all() and not np.isfinite(after).all())
    return bool((np.isfinite(before) & ~np.isfinite(after)).any())


def _relative_error(difference: Difference, before: Tensor, after: Tensor) -> float:
    if difference.reason is not None or not difference.is_float:
        return _error(difference)
    finite = np.isfinite(before)
    return float(np.linalg.norm(after[finite] - before[finite])) / (float(np.linalg.norm(before[finite])) or 1)


def _past_default(
    difference: Difference,
    before: Tensor,
    after: Tensor,
    pairs: list[tuple[Value, Value]],
    most_in_embedding: float = MOST_EMBEDDING_ERROR,
) -> str | None:
    """Returns the end of a sentence on how the output exceeds the default tolerance, or None if it does not."""
    if difference.reason is not None or not difference.is_float:
        return "" if _error(difference) > _MOST_LABELS_CHANGED else None
    shape: tuple[int, ...] = getattr(pairs[0][0], "shape", ())
    is_embedding = len(shape) > 1 and shape[-1] >= _NARROWEST_EMBEDDING
    share = _relative_error(difference, before, after)
    if share > (most_in_embedding if is_embedding else _MOST_RELATIVE_ERROR):
        return f", a relative error of {share:.0%}"
    # A caller takes the label from scores, whose order a small relative error can change.
    changed = np.concatenate([_changes_top_score(*pair) for pair in pairs])
    if changed.size and changed.mean() > _MOST_LABELS_CHANGED:
        return f" and changes the highest score in {changed.mean():.0%} of its rows"
    return None


def _changes_top_score(before: Value, after: Value) -> Tensor:
    """Whether the highest score changed, for each row. A near-tie, as within an embedding, does not count."""
    if not isinstance(before, np.ndarray) or kind_of(before.dtype) != "f" or before.ndim < 2 or before.shape[-1] < 2:
        return np.zeros(0, bool)
    old, new = (scores.astype(np.float64).reshape(-1, before.shape[-1]) for scores in (before, after))
    top, chosen = old.max(axis=1), old[np.arange(len(old)), new.argmax(axis=1)]
    with np.errstate(invalid="ignore"):
        return np.asarray(top - chosen > _NEAR_TIE * (top - old.min(axis=1)))


def _floats(value: Value) -> Tensor:
    """All the floats in a tensor, a sequence or a map, in one row."""
    if isinstance(value, list):
        return np.concatenate([np.zeros(0), *map(_floats, value)])
    array = np.asarray(list(value.values()) if isinstance(value, dict) else value)
    return array.ravel().astype(np.float64) if kind_of(array.dtype) == "f" else np.zeros(0)
