"""What tests/clients cannot show, since its clients write only well-formed messages."""

import contextlib
import queue
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from service.codecs.oip.schema import INFERENCE_SERVICE
from tests.support.models import adding, onnx_text
from tests.support.server import PATIENCE_SECONDS, Server, wait_until
from tests.support.streaming import TOTAL_STATE, total
from tests.transport.grpc.calls import Calls, refused, request_for, values_of

X = {"name": "x", "datatype": "FP32", "shape": [1]}
FOUR = bytes(4)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    own = Server(tmp_path_factory.mktemp("grpc"), "--grpc-port", 0, max_body_mb=1, max_queued_mb=8)
    own.publish("m", adding(1))
    own.publish("bytes", onnx_text("g (int8[N] x) => (int8[N] y) { y = Identity (x) }"))
    own.publish("text", onnx_text("g (string[N] x) => (string[N] y) { y = Identity (x) }"))
    own.publish("total", total(), state=TOTAL_STATE)
    own.publish("patient", adding(1), max_batch_rows=300, max_wait_ms=60_000)
    yield own
    assert own.stop() == 0
    assert '"traceback"' not in own.log, own.log[own.log.index('"traceback"') :][:4000]


@pytest.fixture
def calls(server):
    with Calls(server) as opened:
        yield opened


def queued(server):
    return server.metric("ortserve_queue_rows", model="patient")


@pytest.mark.parametrize(
    ("model", "tensor", "raw", "code", "cause"),
    [
        ("m", X, [bytes(3)], "invalid_shape", "has 3 bytes"),
        ("m", X, [bytes(8)], "invalid_shape", "has 8 bytes"),
        ("m", X, [], "invalid_shape", "has 0 bytes"),
        ("m", X, [FOUR, FOUR], "invalid_request", "1 inputs and 2 raw_input_contents"),
        ("m", X | {"shape": [-1]}, [FOUR], "invalid_shape", "sizes from 0"),
        ("m", X | {"contents": {"fp32_contents": [1]}}, [FOUR], "invalid_request", "both"),
        ("m", X | {"contents": {"fp64_contents": [1]}}, [], "invalid_value", "send fp32_contents"),
        ("m", X | {"datatype": "FP16", "contents": {"fp32_contents": [1]}}, [], "invalid_value", "send raw_input"),
        ("m", X | {"contents": {"fp32_contents": [1, 2]}}, [], "invalid_shape", "'x'"),
        ("bytes", X | {"datatype": "INT8", "contents": {"int_contents": [128]}}, [], "invalid_value", "128"),
        ("text", X | {"datatype": "BYTES"}, [b"\x05\0\0\0ab"], "invalid_request", "ends inside"),
        ("text", X | {"datatype": "BYTES", "contents": {"bytes_contents": [b"\xff"]}}, [], "invalid_value", "UTF-8"),
    ],
)
def test_bad_contents_are_the_clients_error(calls, model, tensor, raw, code, cause):
    request = request_for(model, inputs=[tensor], raw_input_contents=raw)
    assert cause in refused("INVALID_ARGUMENT", code, calls.infer, request)


@pytest.mark.parametrize("length", [3, 300_000])
def test_bytes_that_are_no_message_are_the_clients_error(calls, length):
    assert "protobuf" in refused("INVALID_ARGUMENT", "invalid_request", calls.infer, b"\xff" * length)


@pytest.mark.parametrize("repeats", [1, 40_000])
def test_typed_contents_keep_every_float(calls, repeats):
    x = np.tile(np.float32([0.1, np.inf, np.nan, -3]), repeats)
    tensor = X | {"shape": x.shape, "contents": {"fp32_contents": x}}
    np.testing.assert_array_equal(calls.infer(request_for("m", inputs=[tensor], raw_input_contents=[])), x + 1)


@pytest.mark.parametrize("compression", [grpc.Compression.NoCompression, grpc.Compression.Gzip])
def test_a_message_is_limited_also_once_it_is_expanded(calls, compression):
    assert calls.infer(request_for("m", np.zeros(250_000)), compression=compression) == [1] * 250_000
    with pytest.raises(grpc.RpcError) as caught:
        calls.infer(request_for("m", np.zeros(270_000)), compression=compression)
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_a_call_that_ends_as_its_status_is_sent_is_no_error_of_the_server(start_server):
    own = start_server("--grpc-port", 0)
    own.publish("m", adding(1))

    def call_impatiently(_):
        with Calls(own) as calls:
            # About one in a thousand of these deadlines falls on that moment.
            for turn in range(750):
                with contextlib.suppress(grpc.RpcError):
                    calls.infer(request_for("m"), timeout=0.001 + turn % 150 / 30_000)

    with ThreadPoolExecutor(8) as callers:
        list(callers.map(call_impatiently, range(8)))
    assert '"level": "error"' not in own.log


def test_the_entries_of_a_request_are_limited(calls):
    assert "65536" in refused(
        "RESOURCE_EXHAUSTED", "body_too_large", calls.infer, request_for("m", inputs=[{}] * 70_000)
    )


def test_answers_and_refusals_give_their_bytes_back(calls):
    # Each of these would use up max_queued_mb several times over.
    for _ in range(20):
        refused("NOT_FOUND", "model_not_found", calls.infer, request_for("absent", np.zeros(200_000)))
        assert len(calls.infer(request_for("m", np.zeros(200_000)))) == 200_000
        (reply,) = calls.stream(iter([request_for("m", np.zeros(200_000))]))
        assert not reply.error_message


def test_responses_that_are_not_read_count_as_in_flight_until_their_callers_leave(server, calls):
    def answered():
        return server.metric("ortserve_requests_total", model="m")

    def has_room():
        return calls.method("ModelInfer").future(large).code() == grpc.StatusCode.OK

    large, small_window = request_for("m", np.zeros(250_000)), [("grpc.http2.bdp_probe", 0)]
    with Calls(server, options=small_window) as idle:
        # As a stream, the response is not read until it is asked for.
        call, unread = idle.channel.stream_stream(f"/{INFERENCE_SERVICE}/ModelInfer"), []
        for _ in range(8):
            before = answered()
            if not has_room():
                break
            unread.append(call(iter([large.SerializeToString()])))
            wait_until(lambda before=before: answered() == before + 2, "the response to be ready")
        assert 0 < len(unread) < 8
        refused("UNAVAILABLE", "queue_full", calls.infer, large)
    wait_until(has_room, "the bytes to be given back")


def test_a_unary_call_without_a_message_is_the_clients_error(calls):
    call = calls.channel.stream_unary(f"/{INFERENCE_SERVICE}/ModelInfer")
    assert "before its message" in refused("INVALID_ARGUMENT", "invalid_request", call, iter([]))


def test_the_key_is_checked_before_the_message_has_come(start_server):
    never = queue.Queue()
    with Calls(start_server(grpc_port=0, predict_key="a-key-for-predictions")) as calls:
        call = calls.channel.stream_unary(f"/{INFERENCE_SERVICE}/ModelInfer")
        refused("UNAUTHENTICATED", "invalid_key", call, iter(never.get, None), timeout=PATIENCE_SECONDS)
    never.put(None)


def test_an_error_is_counted_and_logged_with_the_request_id(server, calls):
    before = server.metric("ortserve_requests_total", model="bytes", status=422)
    with pytest.raises(grpc.RpcError) as caught:
        calls.infer(request_for("bytes"), metadata=[("x-request-id", "trace-9")])
    assert ("x-request-id", "trace-9") in caught.value.trailing_metadata()
    assert server.metric("ortserve_requests_total", model="bytes", status=422) == before + 1
    (line,) = [event for event in server.events("request failed") if event.get("request_id") == "trace-9"]
    assert (line["model"], line["code"]) == ("bytes", "invalid_value")


def test_a_call_past_its_deadline_leaves_the_queue_without_running(server, calls):
    runs = server.metric("ortserve_batch_rows_count", model="patient")
    with pytest.raises(grpc.RpcError) as caught:
        calls.infer(request_for("patient"), timeout=0.5)
    assert caught.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    wait_until(lambda: queued(server) == 0, "the request to leave")
    assert server.metric("ortserve_batch_rows_count", model="patient") == runs


def test_both_transports_share_a_run(server, calls):
    runs = server.metric("ortserve_batch_rows_count", model="patient")
    waiting = calls.method("ModelInfer").future(request_for("patient", [5]))
    wait_until(lambda: queued(server) == 1, "the request to be queued")
    assert server.outputs("patient", [0] * 299) == {"y": [1] * 299}
    assert values_of(waiting.result()) == [6]
    assert server.metric("ortserve_batch_rows_count", model="patient") == runs + 1


def test_a_burst_of_more_calls_than_a_connection_takes_is_answered(calls):
    burst = [calls.method("ModelInfer").future(request_for("m", [number])) for number in range(3000)]
    assert [values_of(call.result()) for call in burst] == [[number + 1] for number in range(3000)]


def test_a_stream_has_a_bound_on_its_requests_which_leave_with_it(server, calls):
    # Unbounded, they would fill a batch, and leave the queue empty.
    replies = calls.stream(request_for("patient") for _ in range(300))
    wait_until(lambda: queued(server) == 256, "the stream to fill its window")
    assert calls.infer(request_for("m")) == [2]
    assert queued(server) == 256
    replies.cancel()
    # It joins a queue that the others must leave first. Were they to wait out their time, it would go with them.
    staying = calls.method("ModelInfer").future(request_for("patient"))
    wait_until(lambda: queued(server) == 1, "the stream's requests to leave")
    staying.cancel()
    wait_until(lambda: queued(server) == 0, "the last request to leave")


def test_a_small_turn_does_not_pass_one_that_is_parsed_on_a_thread(calls):
    def turn(value, padding="", **flags):
        parameters = {"sequence_id": {"int64_param": 1}, "padding": {"string_param": padding}}
        return request_for("total", [value], parameters=parameters | {k: {"bool_param": v} for k, v in flags.items()})

    turns = [turn(1, "p" * 200_000, sequence_start=True), turn(2), turn(4, "p" * 200_000), turn(8, sequence_end=True)]
    assert [values_of(reply.infer_response) for reply in calls.stream(iter(turns))] == [[1], [3], [7], [15]]


def test_an_error_in_a_stream_carries_its_requests_id(calls):
    requests = queue.Queue()
    replies = calls.stream(iter(requests.get, None))
    for request in (request_for("m", id="a", raw_input_contents=[FOUR, FOUR]), b"\xff", request_for("m", id="c"), None):
        requests.put(request)
    assert [(reply.infer_response.id, bool(reply.error_message)) for reply in replies] == [
        ("a", True),
        ("", True),
        ("c", False),
    ]


def test_a_proxied_change_needs_a_key(calls):
    proxied = [("x-forwarded-for", "192.0.2.1")]
    message = refused("PERMISSION_DENIED", "admin_required", calls.call, "RepositoryModelLoad", proxied, model_name="m")
    assert "ORTSERVE_ADMIN_KEY" in message
    calls.call("RepositoryModelLoad", model_name="m")


@pytest.mark.parametrize(
    "fields",
    [
        {"repository_name": "other"},
        {"parameters": {"config": {"int64_param": 1}}},
        {"parameters": {"file:1/model.onnx": {"string_param": "text"}}},
        {"parameters": {"flie:1/model.onnx": {"bytes_param": b"x"}}},
    ],
)
def test_a_malformed_load_is_refused(calls, fields):
    refused("INVALID_ARGUMENT", "invalid_request", calls.call, "RepositoryModelLoad", model_name="m", **fields)


def test_standard_health_and_unknown_methods(calls):
    assert [*calls.health("Check"), *calls.health("Check", "inference.GRPCInferenceService")] == ["SERVING"] * 2
    refused("NOT_FOUND", "service_not_found", list, calls.health("Check", "other"))
    assert next(calls.health("Watch", "other")) == "SERVICE_UNKNOWN"
    assert "/a.B/C" in refused("UNIMPLEMENTED", "route_not_found", calls.channel.unary_unary("/a.B/C"), b"")
