"""The settings, the sampling and the queue of traces. OpenTelemetry's own code is the judge where it has any."""

import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from service.core.config import Config
from service.core.errors import StartupError
from service.inference.tracing import start_tracing
from service.sandbox.environment import child_environment, secret_files
from service.telemetry.export_queue import ExportQueue
from service.telemetry.trace_settings import parse_traceparent, trace_settings

URL = "http://127.0.0.1:4318"
NAMED = {"OTEL_EXPORTER_OTLP_ENDPOINT": URL}


def extracted(header):
    return TraceContextTextMapPropagator().extract({"traceparent": header})


@given(
    st.sampled_from(["00", "00", "01", "ff", "0", "0G"]),
    st.sampled_from(["1a" * 16, "1a" * 16, "0" * 32, "1A" * 16, "1" * 31]),
    st.sampled_from(["2b" * 8, "2b" * 8, "0" * 16, "2" * 17]),
    st.sampled_from(["00", "01", "02", "03", "1"]),
    st.sampled_from(["", "", " ", "-more", "x"]),
)
def test_a_traceparent_is_read_as_the_library_reads_it(version, trace_id, span_id, flags, rest):
    header = f"{version}-{trace_id}-{span_id}-{flags}{rest}"
    found = trace.get_current_span(extracted(header)).get_span_context()
    expected = (found.trace_id, found.span_id, found.trace_flags.sampled) if found.is_valid else None
    assert parse_traceparent(header.encode()) == expected


@pytest.mark.parametrize("prefix", ["", "parentbased_"])
@pytest.mark.parametrize("name", ["always_on", "always_off", "traceidratio"])
def test_samplers_decide_as_the_librarys_do(monkeypatch, prefix, name):
    variables = {"OTEL_TRACES_SAMPLER": prefix + name, "OTEL_TRACES_SAMPLER_ARG": "0.25"}
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    ours, theirs = trace_settings(URL, variables).sampler, TracerProvider(shutdown_on_exit=False).sampler
    for trace_id in (1, 2**62 - 1, 2**62, 2**100 + 5, 2**128 - 1):
        for flag in (None, False, True):
            parent = None if flag is None else extracted(f"00-{trace_id:032x}-{1:016x}-0{flag:d}")
            assert ours.samples(trace_id, flag) == theirs.should_sample(parent, trace_id, "").decision.is_sampled()


@pytest.mark.parametrize(
    ("setting", "variables", "endpoint"),
    [
        (None, {"OTEL_SERVICE_NAME": "a", "OTEL_TRACES_EXPORTER": "otlp", "OTEL_EXPORTER_OTLP_ENDPOINT": " "}, None),
        (URL, {"OTEL_SDK_DISABLED": "True"}, None),
        (URL, {"OTEL_TRACES_EXPORTER": "none"}, None),
        (None, NAMED, f"{URL}/v1/traces"),
        (f"{URL}/v1/traces", {}, f"{URL}/v1/traces"),
        (f"{URL}/own/", {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{URL}/other"}, f"{URL}/own/v1/traces"),
        (None, NAMED | {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{URL}/exact"}, f"{URL}/exact"),
        (URL, {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "grpc"}, URL),
    ],
)
def test_traces_go_only_where_the_user_says(setting, variables, endpoint):
    settings = trace_settings(setting, variables)
    assert (settings and settings.endpoint) == endpoint


@pytest.mark.parametrize(
    ("variables", "remedy"),
    [
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, "http/protobuf, grpc"),
        ({"OTEL_TRACES_SAMPLER": "traceidratio", "OTEL_TRACES_SAMPLER_ARG": "10%"}, "from 0 to 1"),
        ({}, "install the extra tracing"),
    ],
)
def test_a_problem_stops_the_start_only_if_the_setting_asked_for_traces(monkeypatch, caplog, variables, remedy):
    monkeypatch.setitem(sys.modules, "service.telemetry.otlp", None)
    with pytest.raises(StartupError, match=remedy):
        start_tracing(Config(otlp_endpoint=URL), variables)
    assert start_tracing(Config(), NAMED | variables) is None
    assert remedy in caplog.records[-1].fields["reason"]


def test_the_sandbox_gets_no_secret_of_the_collector():
    variables = {"OTEL_EXPORTER_OTLP_HEADERS": "a=b", "OTEL_EXPORTER_OTLP_CLIENT_KEY": "/keys/otlp.pem"}
    assert not variables.keys() & child_environment(Config(), variables).keys()
    assert secret_files(Config(), variables) == ["/keys/otlp.pem"]


def test_a_full_queue_drops_and_keeps_room_for_what_is_important(caplog):
    sent, is_sending, may_end = [], threading.Event(), threading.Event()

    def send(items):
        is_sending.set()
        may_end.wait()
        sent.extend(items)

    queue = ExportQueue(send, 16, 0.001)
    queue.add("first")
    is_sending.wait()
    for item in ["quick"] * 100 + ["slow"] * 100:
        if queue.admits(item == "slow"):
            queue.add(item)
    may_end.set()
    queue.close()
    assert sent == ["first"] + ["quick"] * 14 + ["slow"] * 2
    assert [record.fields["count"] for record in caplog.records] == [184]
