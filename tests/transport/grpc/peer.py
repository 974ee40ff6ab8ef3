"""A connection in this process, on a transport that keeps what it is sent."""

import asyncio
import functools
from unittest.mock import Mock, patch

from service.inference.in_flight import InFlightBytes
from service.transport.grpc import frames, pacing
from service.transport.grpc.connection import Connection
from service.transport.grpc.frames import frame


class Peer(asyncio.Transport):
    is_reading = True

    def __init__(self):
        self.streams, self.written, self.has_ended, self.in_flight = [], b"", False, InFlightBytes(2**30)
        self.connection = Connection(self.streams.append, set(), Mock(), self.in_flight)
        self.connection.connection_made(self)
        self.send = self.connection.data_received

    def write(self, data):
        self.written += data

    def write_eof(self):
        self.has_ended = True

    abort = write_eof

    def pause_reading(self):
        self.is_reading = False

    def resume_reading(self):
        self.is_reading = True

    def is_closing(self):
        return False

    def can_write_eof(self):
        return True

    def get_write_buffer_size(self):
        return 0

    async def received(self, kind):
        await asyncio.sleep(0)
        data, self.written, found = self.written, b"", []
        while data:
            end = 9 + int.from_bytes(data[:3])
            found += [data[9:end]] * (data[3] == kind)
            data = data[end:]
        return found


def begin(number):
    return frame(frames.HEADERS, frames.END_HEADERS, number, b"\x83")


def in_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        # A pause of the machine must not change what one iteration does.
        with patch.object(pacing, "_SLICE_SECONDS", 1000):
            asyncio.run(test(**fixtures))

    return run
