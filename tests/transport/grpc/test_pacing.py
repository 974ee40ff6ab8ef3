"""What one connection may take of the event loop and of memory."""

import asyncio
from unittest.mock import Mock

import pytest

from service.http.bodies import Limit
from service.transport.grpc import frames, infer, pacing
from service.transport.grpc.frames import Code, frame
from service.transport.grpc.rpc import Rpc
from tests.transport.grpc.peer import Peer, begin, in_loop
from tests.transport.grpc.wire import GREETING


@in_loop
async def test_frames_wait_for_the_next_iteration_once_the_time_is_used_up():
    pacing._SLICE_SECONDS = -1
    peer = Peer()
    peer.send(GREETING + begin(1) + begin(3) + begin(5)[:4])
    peer.send(begin(5)[4:])
    for count in range(4):
        assert (len(peer.streams), peer.is_reading) == (count, count == 3)
        await asyncio.sleep(0)


@in_loop
async def test_so_do_messages_that_have_piled_up():
    pacing._SLICE_SECONDS = -1
    peer, turns = Peer(), []
    peer.send(GREETING + begin(1) + frame(frames.DATA, frames.END_STREAM, 1, bytes(5) * 3))
    while not peer.is_reading:
        await asyncio.sleep(0)
    rpc = Rpc(peer.streams[0])
    while await rpc.next_message(Limit(1, None)) is not None:
        turns.append("message")
        asyncio.get_running_loop().call_soon(turns.append, "others")
    assert turns == ["message", "others", "message", "others", "message"]


@pytest.mark.parametrize(
    "sent",
    [
        b"".join(begin(number) + frame(frames.RST_STREAM, 0, number, bytes(4)) for number in range(3, 25, 2)),
        frame(frames.PING, 0, 0, bytes(8)) * 11,
        frame(frames.SETTINGS, 0, 0) * 11,
        frame(frames.PRIORITY, 0, 1, bytes(5)) * 11,
        frame(frames.DATA, 0, 1) * 11,
        frame(frames.HEADERS, 0, 3) + frame(frames.CONTINUATION, frames.END_STREAM, 3) * 11,
        frame(99, 0, 0) * 11,
    ],
    ids=["resets", "pings", "settings", "priorities", "empty data", "continuations", "unknown"],
)
@in_loop
async def test_frames_that_advance_no_call_have_a_rate(monkeypatch, sent):
    monkeypatch.setattr(pacing, "_MOST_CONTROL_FRAMES_PER_SECOND", 10)
    peer = Peer()
    peer.send(GREETING + begin(1) + sent)
    (goaway,) = await peer.received(frames.GOAWAY)
    assert goaway[4:8] == Code.ENHANCE_YOUR_CALM.to_bytes(4)


@in_loop
async def test_a_client_may_reset_each_call_that_was_answered(monkeypatch):
    monkeypatch.setattr(pacing, "_MOST_CONTROL_FRAMES_PER_SECOND", 10)
    peer = Peer()
    peer.send(GREETING)
    for number in range(1, 60, 2):
        peer.send(begin(number))
        peer.streams[-1].write_headers(b"", is_last=True)
        peer.send(frame(frames.RST_STREAM, 0, number, bytes(4)))
    assert (len(peer.streams), peer.has_ended) == (30, False)


@in_loop
async def test_the_streams_of_a_connection_share_a_limit_on_unanswered_requests(monkeypatch):
    monkeypatch.setattr(infer, "_MOST_ON_A_CONNECTION", 10)
    peer, inference = Peer(), Mock()
    inference.shedding.until, inference.in_flight = 0, peer.in_flight
    inferring = infer.Inferring(inference, Mock(), Mock(), Limit(1, None), asyncio.Event())
    peer.send(GREETING + b"".join(begin(each) + frame(frames.DATA, 0, each, bytes(5) * 50) for each in (1, 3, 5)))
    calls = [asyncio.create_task(inferring.stream(Rpc(stream))) for stream in peer.streams]
    for _ in range(5):
        await asyncio.sleep(0)
    assert inference.refuse.call_count + inference.submit.call_count == 10 + 1 + 1
    for call in calls:
        call.cancel()
    await asyncio.wait(calls)
    assert peer.connection.unanswered == 0
