"""Runs a model in the middle of an edit, to compare its answers with another's."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple, Self

from service.codecs.inputs import feeds_from_arrays
from service.core.errors import Invalid, ServiceError
from service.core.tensors import Feeds, Tensor, Value
from service.graph import declared, traits, walk
from service.graph.analysis.merging import decide_on_merging, unproven
from service.graph.draft.draft import Draft
from service.graph.draft.layout import lay_out
from service.graph.files import Model
from service.graph.opsets.downgrade import for_runtime
from service.graph.probes import LOOP_PROBE_SECONDS, NoProbes, Prober, probe_threads, split_rows
from service.runtime.agreement import MERGED_TOLERANCE, difference
from service.runtime.onnxruntime_sessions import open_as_served
from service.runtime.session import Cancellation, Fault, Node, Session, SessionError
from service.schemas.analysis import Analysis
from service.schemas.comparison import Difference

Answer = dict[str, Value]

MADE_UP_CASES = 8
# Limits how many more cases are generated, since all are kept in memory with their answers.
_MOST_MADE_UP_ELEMENTS = 2**24
_ROWS_AT_ONCE = 64


class Cases(NamedTuple):
    """Inputs that a model answered, and its answers."""

    source: Literal["samples", "generated"]
    feeds: list[Feeds]
    answers: list[Answer]


class Trial:
    """A model loaded for test runs. Opening it and running it may raise SessionError."""

    def __init__(self, model: Model, weights_folder: Path) -> None:
        try:
            model = for_runtime(model, weights_folder)
        except Invalid as error:
            raise SessionError(Fault.MODEL, error.message) from None
        session = open_as_served(model.SerializeToString(), weights_folder, probe_threads())
        self.signature = declared.with_declared_shapes(session.signature(), model)
        flat = walk.inlined(model)
        self.draws_random_numbers = traits.draws_random_numbers(flat)
        self.behind_float16 = traits.behind_float16(flat)
        self._has_loop = traits.has_loop(flat)
        self.session = _Stoppable(session)

    @classmethod
    def of(cls, draft: Draft, scratch: Path) -> Self:
        return cls(*laid_out(draft.export(), draft, scratch))

    def fit(self, arrays: Mapping[str, Tensor]) -> Feeds | None:
        """The arrays that are inputs of this model, if they make a valid request."""
        try:
            known = {name: array for name, array in arrays.items() if name in self.signature.input_by_name}
            return feeds_from_arrays(known, self.signature)
        except ServiceError:
            return None

    def cases(self, samples: Mapping[str, Tensor] | None, made_up: int = MADE_UP_CASES) -> Cases:
        """The samples if the model answers them, or else made-up inputs. Raises NoProbes if it answers none."""
        if samples is not None and (fitting := self.fit(samples)) is not None:
            for feeds in (split_rows(fitting, self.signature, _ROWS_AT_ONCE), [fitting]):
                try:
                    return Cases("samples", feeds, self.answers(feeds))
                except SessionError:
                    continue
        prober = Prober(self.session, self.signature, None)
        with self.session.stopped_after(LOOP_PROBE_SECONDS if self._has_loop else None):
            example = prober.find_example()
            elements = sum(getattr(value, "size", 1) for value in (*example.values(), *prober.run(example)))
            feeds = prober.variations(max(MADE_UP_CASES, min(made_up, _MOST_MADE_UP_ELEMENTS // max(elements, 1))))
        return Cases("generated", feeds, self.answers(feeds))

    def answers(self, cases: Sequence[Feeds]) -> list[Answer]:
        names = [spec.name for spec in self.signature.outputs if spec.is_supported]
        if not names:
            raise NoProbes("no output has a type that can be received")
        return [dict(zip(names, self.session.run(names, feeds), strict=True)) for feeds in cases]


def laid_out(model: Model, draft: Draft, scratch: Path) -> tuple[Model, Path]:
    """A model that was exported from the draft, and the one folder that holds its weights."""
    return model, next((file.parent for file in lay_out(model, draft.weights_folder, scratch).values()), scratch)


def why_unmerged(draft: Draft, samples: Mapping[str, Tensor] | None, scratch: Path) -> str | None:
    """The reason that validation will give for not merging the draft's requests, or None if it will merge them."""
    analysis = merge_analysis(draft, samples, scratch)
    return None if analysis.mergeable else analysis.reason


def merge_analysis(draft: Draft, samples: Mapping[str, Tensor] | None, scratch: Path) -> Analysis:
    model, folder = laid_out(draft.export(), draft, scratch)
    model = for_runtime(model, folder)
    trial = Trial(model, folder)
    analysis = unproven(trial.signature)
    analysis.draws_random_numbers = trial.draws_random_numbers
    prober = Prober(trial.session, trial.signature, trial.fit(samples or {}))
    decide_on_merging(walk.inlined(model), analysis, prober, folder)
    return analysis


def differences(expected: Sequence[Answer], found: Sequence[Answer]) -> dict[str, Difference]:
    """Measures each output that both sides have, over all the answers."""
    pairs = list(zip(expected, found, strict=True))
    return {
        name: difference(((left[name], right[name]) for left, right in pairs), MERGED_TOLERANCE, MERGED_TOLERANCE)
        for name in found[0]
        if name in expected[0]
    }


class _Stoppable:
    """A session with a time limit, since a generated trip count can keep a Loop going for ever."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.device = session.device
        self._cancellation: Cancellation | None = None

    @property
    def nodes_by_device(self) -> dict[str, list[Node]]:
        return self._session.nodes_by_device

    def run(self, outputs: Sequence[str], feeds: Feeds, cancellation: Cancellation | None = None) -> list[Value]:
        return self._session.run(outputs, feeds, self._cancellation)

    @contextmanager
    def stopped_after(self, seconds: float | None) -> Iterator[None]:
        self._cancellation = cancellation = Cancellation()
        timer = threading.Timer(seconds or 0, cancellation.request)
        if seconds is not None:
            timer.start()
        try:
            yield
        except NoProbes:
            if cancellation.requested:
                raise NoProbes("its Loop did not end on made-up inputs") from None
            raise
        finally:
            timer.cancel()
            self._cancellation = None
