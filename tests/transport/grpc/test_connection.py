"""The protocol's state, in this process."""

import asyncio
import random

import pytest

from service.transport.client_timeouts import Wait
from service.transport.grpc import frames
from service.transport.grpc.frames import Code, frame
from service.transport.grpc.headers import encode
from service.transport.grpc.rpc import Rpc
from tests.transport.grpc.peer import Peer, begin, in_loop
from tests.transport.grpc.wire import GREETING


@in_loop
async def test_padded_and_continued_frames_may_come_a_byte_at_a_time():
    peer, head = Peer(), frame(frames.HEADERS, frames.PADDED | frames.HAS_PRIORITY, 1, b"\2" + bytes(5) + b"\x83\0\0")
    data = frame(frames.DATA, frames.PADDED | frames.END_STREAM, 1, b"\1abc\0")
    for byte in (
        GREETING + head + frame(frames.CONTINUATION, frames.END_HEADERS, 1, b"\x84") + frame(99, 0, 0, b"new") + data
    ):
        peer.send(bytes([byte]))
    (stream,) = peer.streams
    assert (stream.head.fields, await stream.read(9, 9)) == ({b":method": b"POST", b":path": b"/"}, b"abc")


@in_loop
async def test_a_reply_keeps_within_both_windows():
    peer = Peer()
    peer.send(GREETING + frame(frames.SETTINGS, 0, 0, frames.SETTING.pack(frames.INITIAL_WINDOW_SIZE, 3)) + begin(1))
    writing = asyncio.create_task(peer.streams[0].write(bytes(100_000)))
    for step, sent in [
        (b"", 3),
        (frame(frames.SETTINGS, 0, 0, frames.SETTING.pack(frames.INITIAL_WINDOW_SIZE, 10)), 7),
        (frame(frames.WINDOW_UPDATE, 0, 1, (10**6).to_bytes(4)), 65_535 - 10),
        (frame(frames.WINDOW_UPDATE, 0, 0, (10**6).to_bytes(4)), 100_000 - 65_535),
    ]:
        peer.send(step)
        await asyncio.sleep(0)
        sizes = list(map(len, await peer.received(frames.DATA)))
        assert (sum(sizes), max(sizes) <= 2**14) == (sent, True)
    await writing


@in_loop
async def test_the_starts_of_many_messages_do_not_use_up_the_connections_window():
    peer, numbers = Peer(), range(1, 2048, 2)
    peer.send(GREETING + b"".join(map(begin, numbers)))
    reads = [asyncio.create_task(Rpc(stream).only_message()) for stream in peer.streams]
    start = (b"\0" + (10**6).to_bytes(4)).ljust(2**14, b"\0")
    peer.send(b"".join(frame(frames.DATA, 0, number, start) for number in numbers))
    assert peer.connection.is_full
    await asyncio.sleep(0)
    assert (peer.connection.is_full, any(read.done() for read in reads)) == (False, False)
    assert peer.in_flight.used == 1024 * (2**14 - 5)


@in_loop
async def test_an_idle_connection_ends_after_the_calls_that_crossed_its_notice():
    peer = Peer()
    peer.send(GREETING)
    peer.connection.give_up(peer.connection.waiting()[0], 30)
    (ping,) = await peer.received(frames.PING)
    peer.send(begin(1) + frame(frames.PING, frames.ACK, 0, ping) + begin(3))
    assert await peer.received(frames.RST_STREAM) == [Code.REFUSED_STREAM.to_bytes(4)]
    (stream,) = peer.streams
    assert not peer.has_ended
    stream.close()
    assert peer.has_ended


@in_loop
async def test_an_idle_stream_lasts_while_its_client_answers_pings():
    peer = Peer()
    peer.send(GREETING + begin(1))
    for answers in (True, False):
        assert peer.connection.waiting()[0] is Wait.NEXT_REQUEST
        peer.connection.give_up(Wait.NEXT_REQUEST, 30)
        (ping,) = await peer.received(frames.PING)
        peer.send(frame(frames.PING, frames.ACK, 0, ping) * answers)
    assert not peer.has_ended
    peer.connection.give_up(peer.connection.waiting()[0], 30)
    assert peer.has_ended


@pytest.mark.parametrize(
    ("sent", "code"),
    [
        (frame(frames.DATA, 0, 3), Code.PROTOCOL_ERROR),
        (begin(3) + frame(frames.DATA, 0, 2), Code.PROTOCOL_ERROR),
        (begin(1), Code.PROTOCOL_ERROR),
        (frame(frames.HEADERS, frames.END_HEADERS | frames.HAS_PRIORITY, 3, bytes(4)), Code.PROTOCOL_ERROR),
        (frame(frames.WINDOW_UPDATE, 0, 3, (1).to_bytes(4)), Code.PROTOCOL_ERROR),
        (frame(frames.WINDOW_UPDATE, 0, 0, bytes(4)), Code.PROTOCOL_ERROR),
        (frame(frames.WINDOW_UPDATE, 0, 0, frames.LARGEST.to_bytes(4)), Code.FLOW_CONTROL_ERROR),
        (frame(frames.WINDOW_UPDATE, 0, 1, frames.LARGEST.to_bytes(4)), Code.FLOW_CONTROL_ERROR),
        (frame(frames.SETTINGS, 0, 0, frames.SETTING.pack(4, 2**31)), Code.FLOW_CONTROL_ERROR),
        (frame(frames.SETTINGS, 0, 0, frames.SETTING.pack(5, 2**24)), Code.PROTOCOL_ERROR),
        (frame(frames.SETTINGS, frames.ACK, 0, bytes(6)), Code.FRAME_SIZE_ERROR),
        (frame(frames.PRIORITY, 0, 0, bytes(5)), Code.PROTOCOL_ERROR),
        (frame(frames.GOAWAY, 0, 0), Code.FRAME_SIZE_ERROR),
        # A small block that expands, by naming one large field again and again.
        (
            frame(frames.HEADERS, frames.END_HEADERS, 3, b"\x41\x7e" + bytes(126) + b"\xbe" * 500),
            Code.ENHANCE_YOUR_CALM,
        ),
        (begin(2), Code.PROTOCOL_ERROR),
        (frame(frames.HEADERS, 0, 3) + frame(frames.PING, 0, 0, bytes(8)), Code.PROTOCOL_ERROR),
        (frame(frames.HEADERS, 0, 3) + frame(frames.CONTINUATION, 0, 3, bytes(2**14)) * 5, Code.ENHANCE_YOUR_CALM),
        (frame(frames.HEADERS, frames.END_HEADERS, 3, b"\xff"), Code.COMPRESSION_ERROR),
        (frame(frames.DATA, 0, 1, bytes(2**14 + 1)), Code.FRAME_SIZE_ERROR),
        (frame(frames.DATA, 0, 1, bytes(2**14)) * 17, Code.FLOW_CONTROL_ERROR),
        (frame(frames.DATA, frames.END_STREAM, 1) * 2, Code.STREAM_CLOSED),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
@in_loop
async def test_a_violation_ends_the_connection_with_its_code(sent, code):
    peer = Peer()
    peer.send(GREETING + begin(1) + sent)
    (goaway,) = await peer.received(frames.GOAWAY)
    assert (goaway[4:8], peer.has_ended, peer.in_flight.used) == (code.to_bytes(4), True, 0)


@pytest.mark.parametrize(
    "fields",
    [
        [(b":path", b"/a"), (b":path", b"/b")],
        [(b"k", b"v"), (b":path", b"/")],
        [(b":status", b"200")],
        [(b"X-Forwarded-For", b"v")],
        [(b"", b"v")],
        [(b"k", b"a\r\nb")],
    ],
)
@in_loop
async def test_malformed_headers_reset_their_call_alone(fields):
    peer = Peer()
    peer.send(GREETING + frame(frames.HEADERS, frames.END_HEADERS, 1, encode(fields)) + begin(3))
    assert await peer.received(frames.RST_STREAM) == [Code.PROTOCOL_ERROR.to_bytes(4)]
    assert [stream.number for stream in peer.streams] == [3]


@in_loop
async def test_a_long_reply_takes_turns_with_the_others():
    peer = Peer()
    peer.send(GREETING + begin(1) + begin(3) + frame(frames.WINDOW_UPDATE, 0, 1, (10**7).to_bytes(4)))
    long, short = (asyncio.create_task(s.write(bytes(size))) for s, size in zip(peer.streams, (10**6, 9), strict=True))
    for _ in range(3):
        await asyncio.sleep(0)
        peer.send(frame(frames.WINDOW_UPDATE, 0, 0, (1000).to_bytes(4)))
    await asyncio.sleep(0)
    assert (long.done(), short.done()) == (False, True)


@in_loop
async def test_no_status_follows_half_a_message_whose_window_has_just_opened():
    peer = Peer()
    peer.send(GREETING + begin(1))
    rpc = Rpc(stream := peer.streams[0])
    stream.task = asyncio.create_task(rpc.write(bytes(10**5)))
    await asyncio.sleep(0)
    peer.send(b"".join(frame(frames.WINDOW_UPDATE, 0, number, (9).to_bytes(4)) for number in (0, 1)))
    rpc._expire()
    assert await peer.received(frames.RST_STREAM) == [Code.CANCEL.to_bytes(4)]


@in_loop
async def test_what_follows_a_calls_only_message_is_not_held():
    peer = Peer()
    peer.send(GREETING + begin(1) + frame(frames.DATA, 0, 1, bytes(1000)))
    await Rpc(peer.streams[0]).only_message()
    peer.send(frame(frames.DATA, 0, 1, bytes(1000)))
    assert peer.in_flight.used == 0


@in_loop
async def test_random_frames_raise_nothing_and_leave_no_bytes_counted():
    chance = random.Random(0)
    for _ in range(500):
        peer = Peer()
        peer.send(GREETING + begin(1) + begin(3))
        for _ in range(8):
            payload = chance.randbytes(chance.choice([0, 1, 4, 6, 8, 40]))
            peer.send(
                frame(chance.randrange(11), chance.choice([0, 1, 4, 8, 45]), chance.choice([0, 1, 3, 5]), payload)
            )
        peer.connection.connection_lost(None)
        assert (peer.in_flight.used, all(stream.is_closed for stream in peer.streams)) == (0, True)
