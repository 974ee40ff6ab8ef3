"""gRPC has HTTP's limits: on slow clients, bytes in flight, overload and deadlines."""

import base64
import gzip

import numpy as np
import pytest

from service.codecs.oip.schema import message
from service.transport.grpc import frames
from service.transport.grpc.frames import Code, frame
from tests.support.models import adding
from tests.support.server import Server, refusal, wait_until
from tests.transport.grpc.calls import Calls, refused, request_for, values_of
from tests.transport.grpc.wire import GREETING, Wire, prefixed

OK, TOO_SLOW, QUEUE_FULL = (0, ""), (4, "request_timeout"), (14, "queue_full")
SMALL, LARGE = prefixed(request_for("m")), prefixed(request_for("m", np.zeros(60_000)))


def serving(folder, **settings):
    own = Server(folder, grpc_port=0, **settings)
    own.publish("m", adding(1))
    own.publish("patient", adding(1), max_batch_rows=4, max_queue_rows=2, max_wait_ms=60_000)
    yield own
    assert own.stop() == 0
    assert '"level": "error"' not in own.log


@pytest.fixture(scope="module")
def hasty(tmp_path_factory):
    yield from serving(tmp_path_factory.mktemp("hasty"), client_timeout_s=0.5)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    yield from serving(tmp_path_factory.mktemp("small"), max_queued_mb=0.4, max_body_mb=0.3, max_upload_mb=1)


@pytest.mark.parametrize("sent", [b"", frames.PREFACE[:9], GREETING + frame(frames.HEADERS, 0, 1)])
def test_a_connection_that_never_begins_a_call_is_closed(hasty, sent):
    with Wire(hasty, sent) as wire:
        assert frames.HEADERS not in [kind for kind, *_ in wire.frames()]


@pytest.mark.parametrize(
    ("method", "sent"),
    [
        ("ModelInfer", 0),
        ("ModelInfer", 9),
        ("ModelStreamInfer", 2),
        ("ModelStreamInfer", 9),
        ("RepositoryModelLoad", 9),
    ],
)
def test_a_message_that_never_ends_fails_its_call_alone(hasty, method, sent):
    with Wire(hasty) as wire:
        idle = wire.begin("ModelStreamInfer")
        wire.begin(method, SMALL[:sent])
        assert wire.outcome() == TOO_SLOW
        wire.send(frames.DATA, frames.END_STREAM, idle, SMALL)
        assert wire.outcome() == OK


def test_a_trickle_does_not_keep_a_call_open(hasty):
    before = hasty.metric("ortserve_requests_total", status=408)
    with Wire(hasty) as wire:
        number = wire.begin(data=LARGE[:5])
        wait_until(
            lambda: (
                wire.send(frames.DATA, 0, number, b"\0") or hasty.metric("ortserve_requests_total", status=408) > before
            ),
            "the call to be refused",
        )
        assert wire.outcome() == TOO_SLOW


def test_a_reply_that_is_not_read_is_reset(hasty):
    with Wire(hasty) as wire:
        wire.begin(data=LARGE, is_last=True)
        assert wire.next(frames.RST_STREAM) == Code.CANCEL.to_bytes(4)


def test_a_socket_that_is_not_read_is_closed(hasty):
    wide = frames.SETTING.pack(frames.INITIAL_WINDOW_SIZE, 2**30)
    opened = frame(frames.SETTINGS, 0, 0, wide) + frame(frames.WINDOW_UPDATE, 0, 0, (2**30).to_bytes(4))
    with Wire(hasty, GREETING + opened) as wire, pytest.raises(ConnectionError):
        wait_until(lambda: not wire.begin(data=LARGE, is_last=True), "the connection to close")


@pytest.mark.parametrize("method", ["ServerLive", "ServerReady", "ServerMetadata"])
def test_a_method_that_needs_no_key_takes_no_large_message(hasty, method):
    with Wire(hasty) as wire:
        wire.begin(method, LARGE[:9])
        assert wire.outcome() == (8, "body_too_large")


def test_large_metadata_fails_its_call_alone(hasty):
    with Calls(hasty) as calls:
        assert calls.infer(request_for("m"), metadata=[("k-bin", bytes(range(256)) * 40)]) == [2]
        refused(
            "RESOURCE_EXHAUSTED", "headers_too_large", calls.infer, request_for("m"), metadata=[("k", "v" * 20_000)]
        )


def test_an_unknown_compression_is_unimplemented(hasty):
    with Wire(hasty) as wire:
        wire.begin(data=b"\1" + SMALL[1:], metadata=[(b"grpc-encoding", b"snappy")])
        assert wire.outcome() == (12, "extension_not_supported")


@pytest.mark.parametrize("method", ["ModelInfer", "RepositoryModelLoad"])
def test_a_message_counts_as_it_arrives_and_loads_need_room_too(small, method):
    file = {"file:1/model.onnx": {"bytes_param": bytes(200_000)}}
    body = b'{"parameters": {"file:1/model.onnx": "%b"}}' % base64.b64encode(bytes(200_000))

    def load_over_http(content=body, **headers):
        return small.http.post("/v2/repository/models/n/load", content=content, headers=headers)

    with Calls(small) as calls:
        with Wire(small) as wire:
            wire.begin(method, LARGE[:-1])
            # Once this is answered, the message has been counted. A load that came first would take its room.
            wire.begin("ServerLive", bytes(5), is_last=True)
            assert wire.outcome() == OK
            refusal(load_over_http(), 503, "queue_full")
            refusal(load_over_http(gzip.compress(body), **{"content-encoding": "gzip"}), 503, "queue_full")
            refused("UNAVAILABLE", "queue_full", calls.call, "RepositoryModelLoad", model_name="n", parameters=file)
            replies = list(calls.stream(iter([request_for("m", np.zeros(60_000), id="a"), request_for("m", id="b")])))
            assert [(each.infer_response.id, "max_queued_mb" in each.error_message) for each in replies] == [
                ("a", True),
                ("b", False),
            ]
        wait_until(lambda: load_over_http().status_code != 503, "the bytes to be given back")


def test_a_load_has_the_limit_of_an_upload(small):
    def load(size):
        calls.call("RepositoryModelLoad", model_name="n", parameters={"flie": {"bytes_param": bytes(size)}})

    with Calls(small) as calls:
        assert "flie" in refused("INVALID_ARGUMENT", "invalid_request", load, 900_000)
        assert "max_upload_mb" in refused("RESOURCE_EXHAUSTED", "body_too_large", load, 1_100_000)


def test_a_full_queue_refuses_a_request_by_its_start(small):
    with Calls(small) as calls, Wire(small) as wire:
        waiting = calls.stream(iter([request_for("patient")] * 2))
        wait_until(lambda: small.metric("ortserve_queue_rows") == 2, "the queue to fill")
        full = prefixed(request_for("patient", np.zeros(60_000)))
        # The first meets the full queue. The second never arrives whole.
        for sent in (prefixed(request_for("patient")), full[:5000]):
            wire.begin(data=sent)
            assert wire.outcome() == QUEUE_FULL
        unnamed, other = calls.stream(iter([request_for(""), request_for("m")]))
        assert ("names no model" in unnamed.error_message, values_of(other.infer_response)) == (True, [2])
        waiting.cancel()
    assert small.metric("ortserve_requests_total", model="patient", status=503) == 2
    wait_until(lambda: not small.metric("ortserve_queue_rows"), "the queue to empty")


@pytest.mark.parametrize("method", ["ModelInfer", "ModelStreamInfer"])
@pytest.mark.parametrize(("seconds", "status"), [(1, 504), (100, 499)])
def test_a_deadline_is_told_from_a_cancellation(hasty, method, seconds, status):
    def counts():
        return {each: hasty.metric("ortserve_requests_total", model="patient", status=each) for each in (499, 504)}

    before, request = counts(), request_for("patient").SerializeToString()
    with Calls(hasty) as calls:
        call = calls.channel.stream_stream(f"/inference.GRPCInferenceService/{method}")(
            iter([request]), timeout=seconds
        )
        wait_until(lambda: hasty.metric("ortserve_queue_rows") or counts() != before, "the request to arrive")
        if status == 499:
            call.cancel()
        wait_until(lambda: counts() != before, "the request to be counted")
    assert counts() == before | {status: before[status] + 1}


def test_the_server_ends_a_stream_at_its_deadline(hasty):
    with Wire(hasty) as wire:
        wire.begin("ModelStreamInfer", metadata=[(b"grpc-timeout", b"20m")])
        assert wire.outcome() == (4, "deadline_exceeded")


def test_a_reply_is_compressed_like_its_request(hasty):
    body = gzip.compress(LARGE[5:])
    with Wire(hasty) as wire:
        wire.begin(data=b"\1" + len(body).to_bytes(4) + body, metadata=[(b"grpc-encoding", b"gzip")])
        reply = wire.next(frames.DATA)
    assert values_of(message("ModelInferResponse").FromString(gzip.decompress(reply[5:]))) == [1] * 60_000


def test_any_host_name_may_be_called(hasty):
    with Calls(hasty, options=[("grpc.default_authority", "other.example")]) as calls:
        assert calls.infer(request_for("m")) == [2]
