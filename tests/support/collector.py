"""An OTLP receiver on loopback, over HTTP and gRPC. It reads what it gets with OpenTelemetry's own stubs."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as services

from tests.support.server import wait_until


class Collector(services.TraceServiceServicer):
    def __init__(self):
        self.spans, self.headers, self.status = [], [], 200
        # While it is clear, the collector takes requests and does not answer them.
        self.answers = threading.Event()
        self.answers.set()
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                status = collector.status if self.path == "/v1/traces" else 404
                if status == 200:
                    collector.receive(messages.ExportTraceServiceRequest.FromString(body), self.headers.items())
                self.send_response(status, f"for {self.headers['authorization']}")
                self.send_header("content-length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._http.handle_error = lambda *_: None
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()
        self._grpc = grpc.server(ThreadPoolExecutor(2))
        services.add_TraceServiceServicer_to_server(self, self._grpc)
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        self.grpc_url = f"http://127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"
        self._grpc.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.answers.set()
        self._http.shutdown()
        self._http.server_close()
        self._grpc.stop(0).wait()

    def Export(self, request, context):
        self.receive(request, context.invocation_metadata())
        return messages.ExportTraceServiceResponse()

    def receive(self, request, headers):
        self.headers.append({name.lower(): value for name, value in headers})
        self.answers.wait()
        for group in request.resource_spans:
            self.spans += [_plain(span, group.resource) for scope in group.scope_spans for span in scope.spans]

    def requests(self, trace_id=None):
        """The server spans so far."""
        return [span for span in self.spans if span.is_server and trace_id in (None, span.trace_id)]

    def request(self, trace_id):
        (span,) = wait_until(lambda: self.requests(trace_id), f"the trace {trace_id}")
        return span


def _plain(span, resource):
    return SimpleNamespace(
        name=span.name,
        trace_id=span.trace_id.hex(),
        id=span.span_id.hex(),
        parent=span.parent_span_id.hex(),
        state=span.trace_state,
        is_server=span.kind == span.SPAN_KIND_SERVER,
        has_failed=span.status.code == span.status.STATUS_CODE_ERROR,
        start=span.start_time_unix_nano / 1e9,
        end=span.end_time_unix_nano / 1e9,
        links=[link.span_id.hex() for link in span.links],
        attributes=_values(span.attributes),
        resource=_values(resource.attributes),
    )


def _values(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}
