"""Sends finished spans with OpenTelemetry's exporters. It needs the extra `tracing`."""

import logging
import os
import random
import time
from collections.abc import Mapping, Sequence
from enum import Enum

from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, SpanKind, Status, StatusCode, TraceFlags, TraceState

from service import __version__
from service.core import logs
from service.telemetry.trace_settings import TraceSettings

_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_SCOPE = InstrumentationScope("ortserve", __version__)
_FINE, _FAILED = Status(StatusCode.UNSET), Status(StatusCode.ERROR)
# The specification lets a longer one be dropped.
_LONGEST_TRACESTATE = 512


class _LibraryLog(logging.Handler):
    """Keeps the library's messages out of the log. It writes one for each retry, and they may quote a secret header."""

    # The last message without its values, and those values that cannot hold a secret.
    template = cause = ""

    def emit(self, record: logging.LogRecord) -> None:
        values = record.args if isinstance(record.args, tuple) else ()
        statuses = [str(value) for value in values if isinstance(value, int | Enum)]
        errors = [type(value).__name__ for value in values if isinstance(value, Exception)]
        self.template = str(record.msg).replace("%s", "...") if values else "a value is not valid"
        self.cause = ", ".join(statuses + errors) or self.cause


class Exporter:
    """Once it is built, one thread uses it."""

    def __init__(self, settings: TraceSettings) -> None:
        self._log = _LibraryLog(logging.WARNING)
        library = logging.getLogger("opentelemetry")
        library.handlers, library.propagate = [self._log], False
        own = Resource({SERVICE_NAME: "ortserve", "service.version": __version__, "process.pid": os.getpid()})
        self._resource = Resource.create().merge(own).merge(OTELResourceDetector().detect())
        self._exporter = _exporter(settings)
        if self._log.template:
            logs.warning("an OTEL_* variable is ignored", reason=self._log.template)
        self._spans: list[ReadableSpan] = []
        self._epoch = 0.0

    def add(
        self,
        name: str,
        context: SpanContext,
        parent: SpanContext | None,
        times: tuple[float, float],
        attributes: Mapping[str, str | float] | None = None,
        links: Sequence[SpanContext] = (),
        has_failed: bool = False,
    ) -> None:
        """`times` are by time.perf_counter. A span without a parent in this process is a server span."""
        if not self._spans:
            self._epoch = time.time() - time.perf_counter()
        start, end = (int((self._epoch + each) * 1e9) for each in times)
        span = ReadableSpan(
            name,
            context,
            parent,
            self._resource,
            attributes,
            links=[Link(each) for each in links],
            kind=SpanKind.SERVER if parent is None or parent.is_remote else SpanKind.INTERNAL,
            status=_FAILED if has_failed else _FINE,
            start_time=start,
            end_time=end,
            instrumentation_scope=_SCOPE,
        )
        self._spans.append(span)

    def send(self) -> str | None:
        """Sends the spans that were added. Returns the reason if that failed."""
        spans, self._spans, self._log.cause = self._spans, [], ""
        return None if self._exporter.export(spans) is SpanExportResult.SUCCESS else self._log.cause or "no answer"

    @staticmethod
    def remote_context(trace_id: int, span_id: int, tracestate: bytes | None) -> SpanContext:
        is_usable = tracestate is not None and len(tracestate) <= _LONGEST_TRACESTATE
        state = TraceState.from_header([tracestate.decode("latin-1")]) if tracestate and is_usable else None
        return SpanContext(trace_id, span_id, True, _SAMPLED, state)

    @staticmethod
    def new_context(trace_id: int, parent: SpanContext | None) -> SpanContext:
        state = None if parent is None else parent.trace_state
        return SpanContext(trace_id, random.getrandbits(64) or 1, False, _SAMPLED, state)


def _exporter(settings: TraceSettings) -> SpanExporter:
    if settings.over_grpc:
        # grpc reads these at import. Our child processes exec at once, and its own lines are not in the log's format.
        os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(settings.endpoint)
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter(settings.endpoint)
