"""Verifies that the rewritten model gives each row the same answer as the original does."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import numpy as np

from service.core.errors import quote
from service.core.tensors import Feeds, Tensor, Value
from service.graph.analysis.rows.flow import Layout
from service.graph.edits.dynamic_batch.survey import HIDDEN
from service.graph.edits.trial import Answer, Trial
from service.graph.probes import NoProbes
from service.runtime.agreement import Tolerance, first_disagreement
from service.runtime.session import SessionError
from service.schemas.edits import refused

_BATCHES = 3
REMEDY = "export the model again with a free batch axis"


class Original:
    """`groups` holds batches that the model answers. Those of one group have the same shapes."""

    def __init__(self, trial: Trial, samples: Mapping[str, Tensor] | None, inputs: Collection[str], batch: int) -> None:
        self.trial = trial
        self.batch = batch
        self.groups: list[list[Feeds]] = []
        real = self._answered(self._sample_batches(samples or {}, inputs))
        try:
            self.groups.append(trial.cases(None).feeds)
        except NoProbes as error:
            if not real:
                raise refused(
                    f"no input was found that the model answers ({error}), so the result could not be checked; "
                    "upload it with samples"
                ) from None
        if real:
            self.groups.append(real + self._answered(_varied(real[0], inputs)))
        # A length that is folded with the batch must not be taken for a constant.
        for resize in (lambda size: 2 * size, lambda size: size + 1, lambda size: max(1, size // 2)):
            resized = [self._resized(feeds, inputs, resize) for feeds in self.groups[0][:_BATCHES]]
            if _shapes(resized[0]) != _shapes(self.groups[0][0]) and (answered := self._answered(resized)):
                self.groups.append(answered)
                break

    def require_same_answers(self, rewritten: Trial, layouts: Mapping[str, Layout], tolerance: Tolerance) -> None:
        """Raises unless the rewritten model gives each row its original answer, both reordered and alone."""
        carriers = [name for name in self.groups[0][0] if name in layouts]
        for group in self.groups:
            # Inputs that all rows share may pick a branch, so each setting of them is tried.
            for shared in group if len(carriers) < len(group[0]) else group[:1]:
                batches = [shared | {name: feeds[name] for name in carriers} for feeds in group[: _BATCHES + 2]]
                rows = [
                    (_row(feeds, layouts, row, self.batch), _row(answer, layouts, row, self.batch, is_rewritten=False))
                    for feeds in self._answered(batches)
                    for answer in self.trial.answers([feeds])
                    for row in range(self.batch)
                ]
                # The first row is repeated, so that the batch has several rows even if only one was found.
                for chosen in (rows[::-1] + rows[:1], rows[-1:]) if rows else ():
                    _require_rows(rewritten, chosen, layouts, tolerance)

    def answers(self, feeds: Feeds) -> bool:
        try:
            self.trial.answers([feeds])
        except SessionError:
            return False
        return True

    def _answered(self, cases: Iterable[Feeds]) -> list[Feeds]:
        return [feeds for feeds in cases if self.answers(feeds)]

    def _sample_batches(self, samples: Mapping[str, Tensor], inputs: Collection[str]) -> Iterator[Feeds]:
        stacked = [name for name in inputs if name in samples and samples[name].ndim and len(samples[name])]
        for start in range(0, min(_BATCHES * self.batch, len(samples[stacked[0]])) if stacked else 0, self.batch):
            rows = range(start, start + self.batch)
            piece = {name: samples[name].take(rows, axis=0, mode="wrap") for name in stacked}
            if (feeds := self.trial.fit({**samples, **piece})) is not None:
                yield feeds

    def _resized(self, feeds: Feeds, inputs: Collection[str], resize: Callable[[int], int]) -> Feeds:
        resized = dict(feeds)
        for spec in self.trial.signature.required:
            for axis, size in enumerate(spec.shape or ()):
                array = resized[spec.name]
                if not isinstance(size, int) and (axis or spec.name not in inputs) and array.size:
                    resized[spec.name] = array.take(range(resize(array.shape[axis])), axis=axis, mode="wrap")
        return resized


def _varied(feeds: Feeds, inputs: Collection[str]) -> Iterator[Feeds]:
    """Yields variations of a batch, since the samples of a fixed-batch model are often only one batch."""
    yield feeds | {name: np.roll(feeds[name], 1) for name in inputs}
    yield feeds | {name: feeds[name] / 2 for name in inputs if feeds[name].dtype.kind == "f"}


def _shapes(feeds: Feeds) -> list[tuple[int, ...]]:
    return [array.shape for array in feeds.values()]


def _row(values: Answer, layouts: Mapping[str, Layout], row: int, rows: int, is_rewritten: bool = True) -> Answer:
    def taken(value: Value, layout: Layout | None) -> Value:
        if layout is None or (layout == HIDDEN and not is_rewritten):
            return value
        if layout == HIDDEN:
            return np.asarray(value[row])
        if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
            return [taken(item, layout) for item in value]
        # 0 stands for a row's whole share of the axis, which may vary with a free length.
        inner = layout.inner or (1 if isinstance(value, list) else value.shape[layout.axis] // rows)
        return Layout(layout.axis, inner).take_row(value, row, rows)

    return {name: taken(value, layouts.get(name)) for name, value in values.items()}


def _require_rows(
    rewritten: Trial, rows: list[tuple[Feeds, Answer]], layouts: Mapping[str, Layout], tolerance: Tolerance
) -> None:
    feeds = {
        name: np.concatenate([row[name] for row, _ in rows], layouts[name].axis) if name in layouts else shared
        for name, shared in rows[0][0].items()
    }
    try:
        (answer,) = rewritten.answers([feeds])
    except SessionError as error:
        raise refused(f"with a dynamic batch, the model fails on {len(rows)} rows ({error}); {REMEDY}") from None
    for at, (_, expected) in enumerate(rows):
        found = []
        for name, value in answer.items():
            try:
                found.append(_row({name: value}, layouts, at, len(rows))[name])
            except (ValueError, IndexError, ZeroDivisionError):
                raise refused(f"the output {quote(name)} does not grow with the rows; {REMEDY}") from None
        if changed := first_disagreement(list(answer), [expected[name] for name in answer], found, tolerance):
            raise refused(f"with a dynamic batch, the output {quote(changed)} of a row is not what it was; {REMEDY}")
