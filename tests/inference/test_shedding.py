import asyncio

import pytest

from service.core.errors import Unavailable
from service.scheduling.cost import Backlog
from tests.scheduling.test_scheduler import Rig
from tests.support.models import ENDLESS, adding
from tests.support.server import Server, refusal, wait_until
from tests.support.wire import Wire, post


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    """`stuck` has a run that never ends, and a full queue behind it."""
    server = Server(tmp_path_factory.mktemp("full"), probe_timeout_s=0.5, default_model="stuck", device="cpu")
    server.publish("stuck", ENDLESS, sessions=1, max_queue_rows=1, timeout_ms=86_400_000)
    server.publish("free", adding(1))
    with Wire(server) as running, Wire(server) as waiting:
        running.send(post("/predict", b'{"inputs": [1]}'))
        wait_until(lambda: server.metric("ortserve_queue_duration_seconds_count"), "a run")
        waiting.send(post("/predict", b'{"inputs": [1]}'))
        wait_until(lambda: server.metric("ortserve_queue_rows"), "the queue to fill")
        yield server
    server.stop()


def after_a_refusal(server, model, target, body):
    """Pipelined, so that no pause of the test comes between the two."""
    with Wire(server) as wire:
        wire.send(post(f"/predict?model={model}" if model else "/predict", b'{"inputs": [1]}') + post(target, body))
        assert wire.refusal() == (503, "queue_full")
        return wire.refusal()


@pytest.mark.parametrize(
    ("model", "target", "body"),
    [
        (None, "/predict", b"not JSON"),
        ("stuck", "/predict?model=stuck", b"not JSON"),
        ("stuck", "/predict", b'{"model": "stuck", "inputs": not JSON}'),
        ("stuck", "/predict", b'{"inputs": not JSON, "model": "stuck", "timeout_ms": 5}'),
    ],
)
def test_a_request_for_a_full_queue_is_refused_unparsed(full, model, target, body):
    assert after_a_refusal(full, model, target, body) == (503, "queue_full")


@pytest.mark.parametrize("model", [None, "stuck"])
@pytest.mark.parametrize(
    ("target", "body"),
    [
        ("/predict?model=free", b'{"inputs": [1]}'),
        ("/predict", b'{"model": "free", "inputs": [1]}'),
        ("/predict", b'{"outputs": null, "model": "free", "inputs": [1]}'),
    ],
)
def test_other_models_still_answer(full, model, target, body):
    assert after_a_refusal(full, model, target, body) == (200, None)


def test_every_refusal_is_counted_but_only_some_get_a_line(full):
    def logged():
        lines = [event for event in full.events("request failed") if event["status"] == 503]
        return len(lines), sum(event["count"] for event in full.events("more requests failed"))

    with Wire(full) as wire:
        for _ in range(3):
            wire.send(post("/predict", b'{"inputs": [1]}') * 100)
            assert {wire.refusal() for _ in range(100)} == {(503, "queue_full")}
    assert "max_queue_rows" in refusal(full.predict("stuck", [1]), 503, "queue_full")
    refused = full.metric("ortserve_requests_total", model="stuck", status=503)
    wait_until(lambda: sum(logged()) == refused, "the log to sum up the rest")
    assert logged()[1] > 0


def test_a_queue_is_too_long_by_the_pace_of_its_runs():
    backlog = Backlog()
    assert not backlog.exceeds(10, pieces=10**6, waited=60)
    backlog.observe(pieces=16, seconds=0.32, slots=2)
    assert not backlog.exceeds(10, pieces=990, waited=5)
    assert backlog.exceeds(10, pieces=1010, waited=5)
    assert not backlog.exceeds(10, pieces=1010, waited=0.5)
    assert not backlog.exceeds(0.01, pieces=32, waited=5)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.anyio
async def test_a_queue_that_would_outlast_its_callers_sheds_and_then_recovers(tmp_path):
    rig = Rig(tmp_path, max_queue_wait_s=0.1)
    await rig.occupy()
    await asyncio.sleep(0.05)
    await rig.release()
    # Wider than the first, so that it cannot be known to be short and run on the event loop.
    rig.session.gate.clear()
    wide = rig.submit([[1] * 8])
    await asyncio.sleep(0)
    accepted = [rig.submit([[1]]) for _ in range(40)]
    await asyncio.sleep(0.02)
    with pytest.raises(Unavailable, match=r"over 0\.1 s of work"):
        rig.submit([[1]])
    assert await rig.release(wide, *accepted) == [[[2] * 8]] + [[[2]]] * 40
    assert (await rig.submit([[2]])).outputs[0].tolist() == [[4]]


def test_a_connection_that_was_refused_still_gets_each_models_own_reply(full):
    def status(model):
        wire.send(post("/predict", b'{"model": "%b", "inputs": [1]}' % model))
        return wire.reply()[0]

    with Wire(full) as wire:
        assert [status(model) for model in (b"stuck", b"stuck", b"free", b"stuck", b"none")] == [
            503,
            503,
            200,
            503,
            404,
        ]
