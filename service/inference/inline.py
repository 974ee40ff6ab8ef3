"""Predictions that are converted, run and encoded at once on the event loop, with no task for any of them."""

import time
from collections.abc import Callable
from typing import Any

from service.core import logs
from service.core.errors import ServiceError
from service.core.tensors import Feeds
from service.inference.call import Call, Prediction
from service.models.kept_requests import KeptRequests
from service.models.servable import Servable
from service.runtime.agreement import has_nan
from service.scheduling.execution import Answer
from service.scheduling.rows import RowsMismatch, unstack
from service.scheduling.timeline import Run


class InlineBatch:
    """Predictions with one `batch_key`, for one version. Each step returns whether the next can follow."""

    __slots__ = (
        "_answer",
        "_converted",
        "_feeds",
        "_names",
        "_sizes",
        "began",
        "calls",
        "predictions",
        "replies",
        "servable",
        "shared_run",
        "starts",
    )
    _answer: Answer | None
    _feeds: Feeds
    _sizes: list[int]
    shared_run: Run

    def __init__(self, servable: Servable, predictions: list[Prediction[Any]]) -> None:
        self.servable, self.predictions, self.began = servable, predictions, time.perf_counter()
        self.calls: list[Call[Any]] = []
        self.starts: list[float] = []
        self.replies: list[Any] | None = None

    def convert(self) -> bool:
        batch, signature, timeout_ms = self.predictions, self.servable.signature, self.servable.settings.timeout_ms
        for prediction in batch:
            self.calls.append(call := prediction.call)
            self.starts.append(call.started)
            if call.is_gone() or self.began > call.started + (prediction.timeout_ms or timeout_ms) / 1000:
                return False
        first = batch[0]
        self._names = first.output_names(signature)
        self._feeds, self._sizes = (
            first.stacked_feeds(batch, signature) if len(batch) > 1 else (first.feeds(signature), [])
        )
        self._converted = time.perf_counter()
        return True

    def run(self) -> bool:
        self._answer = self.servable.predict_inline(self._feeds, self._names, self._sizes)
        return self._answer is not None

    def encode(self) -> bool:
        assert self._answer is not None
        assert self._answer.run is not None
        self.shared_run = self._answer.run
        self.shared_run.ready = self._converted
        first, signature = self.predictions[0], self.servable.signature
        if self._sizes:
            self.replies = first.encode_each(self.predictions, signature, self._names, self._answer, self._sizes)
        else:
            self.replies = [first.encode(signature, self._names, self._answer, None)]
        return True

    def record(self, kept: KeptRequests) -> None:
        """For a batch whose replies have been sent."""
        assert self._answer is not None
        servable, outputs, sizes = self.servable, self._answer.outputs, self._sizes
        servable.meter.queue_seconds.observe_spans(self.starts, self.began)
        if has_nan(outputs):
            servable.meter.nan_answers += sum(map(has_nan, unstack(outputs, [0] * len(outputs), sizes))) if sizes else 1
        if servable.settings.keep_requests:
            kept.offer(self.calls[0].model, servable, self._feeds, sizes)


_STEPS: tuple[Callable[[InlineBatch], bool], ...] = (InlineBatch.convert, InlineBatch.run, InlineBatch.encode)


def answer_inline(batches: list[InlineBatch]) -> None:
    """Gives each batch its `replies`, unless any of its steps fails.

    All take one step before any takes the next, which keeps the step's code in the CPU's caches.
    """
    for step in _STEPS:
        passed = []
        for batch in batches:
            try:
                if step(batch):
                    passed.append(batch)
            except (ServiceError, RowsMismatch):
                pass
            except Exception as error:
                logs.error("an inline batch failed", error)
        batches = passed
