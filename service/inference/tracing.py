"""Turns answered calls into spans. The event loop only samples them, and a thread builds the spans from their times."""

import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from heapq import nlargest
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from service.core import logs
from service.core.config import Config
from service.core.errors import StartupError, without_extra
from service.inference.call import Call
from service.inference.timings import Timings
from service.scheduling.timeline import Run
from service.telemetry.export_queue import ExportQueue
from service.telemetry.trace_settings import TraceSettings, parse_traceparent, trace_settings

if TYPE_CHECKING:
    from opentelemetry.trace import SpanContext

    from service.telemetry.otlp import Exporter

# A request links to so many of its runs, and has so many spans for its other phases. The longest are chosen.
_MOST_SPANS = 32
# A shorter phase shows only in the attributes of the request's span.
_SHORTEST_SECONDS = 0.001


@dataclass(slots=True)
class _Request:
    """It does not refer to the call, which would keep its connection."""

    trace_id: int
    parent_id: int | None
    tracestate: bytes | None
    status: int
    fields: dict[str, str | int]
    protocol: dict[str, str | int]
    timings: Timings


class Tracing:
    def __init__(self, settings: TraceSettings, exporter: "Exporter", slow_ms: float) -> None:
        self._sampler, self._exporter, self._slow_seconds = settings.sampler, exporter, slow_ms / 1000
        # For the thread alone.
        self._run_spans: WeakKeyDictionary[Run, SpanContext] = WeakKeyDictionary()
        self._queue = ExportQueue(self._send, settings.most_queued, settings.delay_seconds)

    def record(self, calls: Sequence[Call[Any]], oldest: float) -> None:
        slow_before = time.perf_counter() - self._slow_seconds
        for call in calls:
            parent = parse_traceparent(call.header(b"traceparent"))
            trace_id, parent_id, is_sampled = parent or (random.getrandbits(128), None, None)
            if not self._sampler.samples(trace_id, is_sampled):
                continue
            if self._queue.admits(is_important=oldest < slow_before and call.arrived < slow_before):
                call.trace_id, state = trace_id, call.header(b"tracestate")
                self._queue.add(
                    _Request(
                        trace_id, parent_id, state, call.status, call.fields(), call.span_attributes(), call.timings()
                    )
                )

    def close(self) -> None:
        self._queue.close()

    def _send(self, requests: list[_Request]) -> str | None:
        for request in requests:
            self._add_spans(request)
        return self._exporter.send()

    def _add_spans(self, request: _Request) -> None:
        exporter, trace_id, timings = self._exporter, request.trace_id, request.timings
        parent = exporter.remote_context(trace_id, request.parent_id, request.tracestate) if request.parent_id else None
        context = exporter.new_context(trace_id, parent)
        # A request that expired or left may have a run that is still under way.
        ended = (run for run in timings.runs if run.ended <= time.perf_counter())
        runs = nlargest(_MOST_SPANS, ended, key=lambda run: run.ended - run.started)
        links = [self._run_span(run, request, context) for run in runs]
        name = f"predict {request.fields['model']}" if "model" in request.fields else "predict"
        attributes = _attributes({**request.fields, **timings.fields()}) | _without_keys(request.protocol)
        if has_failed := request.status >= 500:
            attributes["error.type"] = str(request.status)
        exporter.add(name, context, parent, (timings.started, timings.ended), attributes, links, has_failed)
        others = (each for each in timings.intervals() if each.phase != "run")
        for phase, start, end in nlargest(_MOST_SPANS, others, key=lambda each: each.end - each.start):
            if end - start >= _SHORTEST_SECONDS:
                exporter.add(phase, exporter.new_context(trace_id, context), context, (start, end))

    def _run_span(self, run: Run, request: _Request, parent: "SpanContext") -> "SpanContext":
        """A run has one span. It is a child of the first of its requests to be traced, and all of them link to it."""
        if (context := self._run_spans.get(run)) is None:
            context = self._run_spans[run] = self._exporter.new_context(request.trace_id, parent)
            model, version = run.owner or (request.fields["model"], request.fields["version"])
            fields = {"model": model, "version": version}
            fields |= {"device": run.device, "batch_size": run.rows, "batch_requests": run.requests}
            self._exporter.add("run", context, parent, (run.started, run.ended), _attributes(fields))
        return context


def _attributes(fields: Mapping[str, str | float]) -> dict[str, str | float]:
    return _without_keys({f"ortserve.{key}": value for key, value in fields.items()})


def _without_keys(fields: Mapping[str, str | float]) -> dict[str, str | float]:
    return {key: logs.masked(value) if isinstance(value, str) else value for key, value in fields.items()}


def start_tracing(config: Config, environment: Mapping[str, str]) -> Tracing | None:
    """Gives None, and imports nothing, unless the user has named an endpoint."""
    try:
        settings = trace_settings(config.otlp_endpoint, environment)
        return None if settings is None else Tracing(settings, _open_exporter(settings), config.slow_request_ms)
    except StartupError as error:
        if config.otlp_endpoint:
            raise
        # A platform may set the variables for every program that it runs.
        logs.warning("no traces are sent", reason=str(error))
        return None


def _open_exporter(settings: TraceSettings) -> "Exporter":
    try:
        from service.telemetry.otlp import Exporter

        return Exporter(settings)
    except ImportError:
        raise StartupError(without_extra("traces need OpenTelemetry", "tracing")) from None
    except Exception as error:
        # The library's message may quote a secret.
        raise StartupError(
            f"OpenTelemetry's exporter cannot start ({type(error).__name__}); check the OTEL_EXPORTER_OTLP_* variables"
        ) from None
