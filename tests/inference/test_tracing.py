"""Spans, as an OTLP receiver gets them."""

import re
import secrets
import time

import grpc
import pytest

from tests.support.collector import Collector
from tests.support.models import adding
from tests.support.server import Server, wait_until
from tests.support.wire import Wire, at_once, request
from tests.transport.grpc.calls import Calls, request_for

PARENT, KEY, SECRET = "00f067aa0ba902b7", "an-admin-key-of-some-length", "the-collectors-token"
QUICKLY = {"OTEL_BSP_SCHEDULE_DELAY": "10", "OTEL_EXPORTER_OTLP_HEADERS": f"authorization={SECRET}"}
TARGET = "/predict?model=m"


def new_trace(flags="01"):
    trace_id = secrets.token_hex(16)
    return trace_id, f"00-{trace_id}-{PARENT}-{flags}"


def send(server, traceparent, model="m", headers=(), **fields):
    body = {"model": model, "inputs": [31337.5], **fields}
    return server.http.post("/predict", json=body, headers={"traceparent": traceparent, **dict(headers)})


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def traced(tmp_path_factory, collector):
    settings = {"otlp_endpoint": collector.url, "grpc_port": 0, "access_log": True, "admin_key": KEY}
    server = Server(tmp_path_factory.mktemp("traced"), environment=QUICKLY, **settings)
    server.http.headers["authorization"] = f"Bearer {KEY}"
    server.publish("m", adding(1))
    yield server
    assert server.stop() == 0
    assert SECRET not in server.log
    assert "traceback" not in server.log


def test_a_request_continues_its_callers_trace(traced, collector):
    (trace_id, header), before = new_trace(), time.time()
    send(traced, header, headers={"tracestate": "vendor=1", "x-request-id": f"order {KEY}"})
    after, span = time.time(), collector.request(trace_id)
    (run,) = (each for each in collector.spans if each.id in span.links)
    assert (span.name, span.parent, span.state, span.has_failed) == ("predict m", PARENT, "vendor=1", False)
    assert (run.name, run.trace_id, run.parent) == ("run", trace_id, span.id)
    assert before - 0.01 < span.start < run.start < run.end < span.end < after + 0.01
    expected = {"url.path": "/predict", "http.response.status_code": 200, "ortserve.request_id": "order [key]"}
    expected |= {"ortserve.model": "m", "ortserve.version": 1, "ortserve.device": "cpu", "ortserve.batch_size": 1}
    assert expected.items() <= span.attributes.items()
    assert (span.resource["service.name"], collector.headers[-1]["authorization"]) == ("ortserve", SECRET)
    assert traced.events("request")[-1]["trace_id"] == trace_id
    assert "31337.5" not in repr((span.attributes, run.attributes)) + traced.log


@pytest.mark.parametrize("max_wait_ms", ["auto", 50], ids=["inline", "queued"])
def test_merged_requests_link_to_the_one_span_of_their_run(traced, collector, max_wait_ms):
    traced.publish(model := f"merged{max_wait_ms}", adding(1), max_wait_ms=max_wait_ms)
    for _ in range(20 if max_wait_ms == "auto" else 0):
        traced.outputs(model, [1] * 8)
    traces = dict(new_trace() for _ in range(4))
    at_once(
        traced, [request([1, 2], f"traceparent: {each}", target=f"/predict?model={model}") for each in traces.values()]
    )
    ((link,),) = {tuple(collector.request(trace_id).links) for trace_id in traces}
    (run,) = (span for span in collector.spans if span.id == link)
    assert (run.attributes["ortserve.batch_size"], run.attributes["ortserve.batch_requests"]) == (8, 4)


def test_an_unsampled_trace_is_left_alone_and_a_malformed_parent_is_ignored(traced, collector):
    unsampled, header = new_trace("00")
    send(traced, header)
    malformed, header = new_trace("zz")
    assert send(traced, header, headers={"tracestate": "=="}).status_code == 200
    assert collector.request(traced.events("request")[-1]["trace_id"]).parent == ""
    assert not [span for span in collector.spans if span.trace_id in (unsampled, malformed)]


def test_only_the_servers_failures_mark_a_span_as_failed(traced, collector):
    traced.publish("waiting", adding(1), max_wait_ms=1000)
    (absent, first), (expired, second) = new_trace(), new_trace()
    send(traced, first, "absent")
    send(traced, second, "waiting", timeout_ms=50)
    assert (collector.request(absent).name, collector.request(absent).has_failed) == ("predict", False)
    span = collector.request(expired)
    assert (span.has_failed, span.attributes["error.type"], span.links) == (True, "504", [])
    assert "queue" in [each.name for each in collector.spans if each.parent == span.id]


def test_grpc_calls_and_each_request_of_a_stream_continue_the_trace(traced, collector):
    (once, first), (streamed, second), (refused, third) = new_trace(), new_trace(), new_trace()
    with Calls(traced) as calls:
        calls.infer(request_for("m"), metadata=[("traceparent", first)])
        list(calls.stream((request_for("m", id=name) for name in "ab"), metadata=[("traceparent", second)]))
        with pytest.raises(grpc.RpcError):
            calls.infer(request_for("absent"), metadata=[("traceparent", third)])
    assert collector.request(refused).attributes["rpc.grpc.status_code"] == 5
    assert (collector.request(once).parent, collector.request(once).attributes["rpc.method"]) == (PARENT, "ModelInfer")
    spans = collector.requests(streamed)
    assert sorted((span.attributes["ortserve.message_id"], span.parent) for span in spans) == [
        ("a", PARENT),
        ("b", PARENT),
    ]


def test_heads_that_differ_only_in_their_trace_and_id_keep_their_own(traced, collector):
    with Wire(traced) as wire:
        for trace_id, header in [new_trace() for _ in range(3)]:
            wire.send(request([1], f"Traceparent: {header}", f"X-Request-Id: {trace_id[:9]}", target=TARGET))
            assert wire.reply()[1]["x-request-id"] == trace_id[:9]
            assert collector.request(trace_id).attributes["ortserve.request_id"] == trace_id[:9]


def test_the_standard_variables_suffice_and_every_worker_sends_its_last_spans(start_server):
    with Collector() as collector:
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": collector.grpc_url,
            "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
            "OTEL_EXPORTER_OTLP_HEADERS": f"authorization={SECRET},{SECRET}",
            "OTEL_SERVICE_NAME": "scoring",
            "OTEL_TRACES_SAMPLER": "always_on",
            "OTEL_BSP_SCHEDULE_DELAY": "3600000",
        }
        server = start_server(environment=variables, workers=2)
        for _ in range(20):
            with Wire(server) as wire:
                wire.send(request([1], f"traceparent: {new_trace('00')[1]}", target=TARGET))
                wire.reply()
        assert server.stop() == 0
        assert [span.resource["service.name"] for span in collector.requests()] == ["scoring"] * 20
        assert collector.headers[0]["authorization"] == SECRET
    assert server.events("an OTEL_* variable is ignored")
    assert SECRET not in server.log


def test_a_collector_that_refuses_or_hangs_gets_one_warning_and_holds_up_nothing(start_server):
    with Collector() as collector:
        collector.status = 401
        variables = QUICKLY | {"OTEL_EXPORTER_OTLP_TIMEOUT": "100000", "OTEL_BSP_MAX_QUEUE_SIZE": "8"}
        server = start_server(environment=variables, otlp_endpoint=collector.url)
        server.publish("m", adding(1))
        wait_until(lambda: server.outputs("m", [1]) and server.events("traces dropped"), "the warning")
        collector.answers.clear()
        collector.status = 200
        wait_until(lambda: server.outputs("m", [1]) and collector.headers, "the collector to hang")
        assert [server.outputs("m", [n]) for n in range(30)] == [{"y": [n + 1]} for n in range(30)]
        assert server.stop() == 0
    (warning,) = server.events("traces dropped")
    assert "(401)" in warning["reason"]
    assert SECRET not in server.log


@pytest.mark.fresh_interpreter
def test_nothing_is_imported_without_an_endpoint(start_server):
    server = start_server(environment={"OTEL_SERVICE_NAME": "scoring", "PYTHONPROFILEIMPORTTIME": "1"})
    assert "service.inference.tracing" in server.log
    # FastAPI imports the API, which sends nothing by itself.
    assert not re.search(r"opentelemetry\.(sdk|exporter)", server.log)
