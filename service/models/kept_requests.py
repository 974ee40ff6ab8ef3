"""A bounded sample of each model's real requests, in this worker's memory."""

import random
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from service.core.config import mebibytes
from service.core.names import KEPT_KINDS, KeptKind
from service.core.settings import Settings
from service.core.tensors import Feeds, Signature, Tensor
from service.models.onnx import OnnxServable
from service.models.servable import Servable
from service.models.tasks.task import Task
from service.scheduling.planning import row_axes
from service.scheduling.rows import count_rows
from service.schemas.analysis import Analysis
from service.store.records import ModelRecord

# Copying is rate-limited, so that it costs the same at any load. A request counts once more for each `_UNIT_BYTES`.
_PER_SECOND = 100
_UNIT_BYTES = 2**18
# A longer request is thinned out, or one table would displace all the rest.
_MOST_ROWS = 64
# What an array takes besides its elements.
_ARRAY_BYTES = 200


class KeptRequest(NamedTuple):
    # By time.time, which orders the requests of several workers.
    when: float
    feeds: dict[str, Tensor]
    size: int


class _Sample:
    """The latest requests of one kind, as far as a token bucket lets them in."""

    def __init__(self) -> None:
        self.requests = deque[KeptRequest]()
        self.size = self.most_requests = self.most_bytes = 0
        self._spent, self._refilled = 0.0, time.monotonic()

    def allowance(self) -> int:
        now = time.monotonic()
        self._spent, self._refilled = max(0, self._spent - (now - self._refilled) * _PER_SECOND), now
        return int(max(self.most_requests, _PER_SECOND) - self._spent)

    def add(self, feeds: Feeds) -> None:
        self._spent += 1
        if sum(value.nbytes for value in feeds.values()) > self.most_bytes:
            return
        size = sum(map(_size_of, feeds.values()))
        self._spent += size / _UNIT_BYTES
        if size <= self.most_bytes:
            # A view would keep its whole batch or body in memory.
            self.requests.append(KeptRequest(time.time(), {name: each.copy() for name, each in feeds.items()}, size))
            self.size += size
            self.trim()

    def trim(self) -> None:
        while len(self.requests) > self.most_requests or self.size > self.most_bytes:
            self.drop_oldest()

    def drop_oldest(self) -> None:
        self.size -= self.requests.popleft().size


class KeptRequests:
    """Used on the event loop only."""

    def __init__(self, settings_of: Callable[[ModelRecord], Settings], most_bytes: int) -> None:
        self._settings_of = settings_of
        self._most_bytes = most_bytes
        self._samples: dict[tuple[str, KeptKind], _Sample] = {}

    @property
    def size(self) -> int:
        return sum(sample.size for sample in self._samples.values())

    def follow(self, record: ModelRecord) -> None:
        """Applies a model's settings. Its requests are dropped once it is deleted, or keeps none."""
        settings = self._settings_of(record)
        for kind in KEPT_KINDS:
            if not (record.versions and settings.keep_requests):
                self._samples.pop((record.name, kind), None)
                continue
            sample = self._samples.setdefault((record.name, kind), _Sample())
            sample.most_requests = settings.keep_requests
            sample.most_bytes = min(self._most_bytes, mebibytes(settings.keep_requests_mb))
            sample.trim()

    def offer(
        self, model: str, target: Servable | Task, feeds: Feeds, sizes: Sequence[int] = (), disagreed: bool = False
    ) -> None:
        """Offers a request that `target` has answered, or stacked requests of these row counts."""
        sample = self._samples.get((model, "disagreed" if disagreed else "recent"))
        if sample is None or (allowance := sample.allowance()) < 1:
            return
        servable = target.servable if isinstance(target, Task) else target
        # Only a model with a graph can be tried on them.
        if not isinstance(servable, OnnxServable):
            return
        # Texts come in order of length, so of more than the sample holds, only the longest would stay.
        for request in _choose(target, feeds, sizes, min(allowance, sample.most_requests)):
            if all(type(value) is np.ndarray for value in request.values()) and sample.allowance() >= 1:
                # It is not known which of a request's rows disagreed, so all are kept if they fit.
                is_whole = disagreed and sum(value.nbytes for value in request.values()) <= sample.most_bytes // 2
                sample.add(request if is_whole else _thinned(request, servable))
        while self.size > self._most_bytes:
            max(self._samples.values(), key=lambda each: each.size).drop_oldest()

    def read(self, model: str, kind: KeptKind) -> list[KeptRequest]:
        return list(sample.requests) if (sample := self._samples.get((model, kind))) else []

    def clear(self, model: str) -> None:
        for kind in KEPT_KINDS:
            while (sample := self._samples.get((model, kind))) and sample.requests:
                sample.drop_oldest()


def has_independent_rows(analysis: Analysis, signature: Signature) -> bool:
    return analysis.mergeable or signature.fixed_at_one_row


def _choose(target: Servable | Task, feeds: Feeds, sizes: Sequence[int], most: int) -> Iterator[Feeds]:
    """Yields up to `most` of the offered requests, chosen at random. Each item of a task counts as one."""

    def indices(count: int) -> list[int]:
        return sorted(random.sample(range(count), min(count, most)))

    if isinstance(target, Task):
        yield from (target.model_feeds[index] for index in indices(len(target.model_feeds)))
    elif sizes:
        edges = [0, *accumulate(sizes)]
        for index in indices(len(sizes)):
            yield {name: value[edges[index] : edges[index + 1]] for name, value in feeds.items()}
    else:
        yield feeds


def _thinned(feeds: Feeds, servable: OnnxServable) -> Feeds:
    """Returns a view of evenly spaced rows, if the model's rows are known not to affect each other."""
    axes = row_axes(servable.analysis, servable.signature).inputs
    rows = count_rows(feeds, axes) or 0
    if rows <= _MOST_ROWS or not has_independent_rows(servable.analysis, servable.signature):
        return feeds
    every = slice(None, None, -(-rows // _MOST_ROWS))
    return feeds | {name: feeds[name][(*[slice(None)] * axis, every)] for name, axis in axes.items()}


def _size_of(value: Tensor) -> int:
    return _ARRAY_BYTES + value.nbytes + (sum(map(sys.getsizeof, value.flat)) if value.dtype.hasobject else 0)
