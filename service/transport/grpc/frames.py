"""HTTP/2's frames and numbers, from RFC 9113."""

import struct
from enum import IntEnum

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
# The length and the kind in one word, then the flags and the stream.
HEAD = struct.Struct(">IBI")
SETTING = struct.Struct(">HI")

DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS, PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = range(10)
END_STREAM = ACK = 0x01
END_HEADERS, PADDED, HAS_PRIORITY = 0x04, 0x08, 0x20
MAX_CONCURRENT_STREAMS, INITIAL_WINDOW_SIZE, MAX_FRAME_SIZE, MAX_HEADER_LIST_SIZE = range(3, 7)

DEFAULT_WINDOW = 2**16 - 1
DEFAULT_FRAME_BYTES = 2**14
# The highest number of a stream, and the largest window.
LARGEST = 2**31 - 1


class Code(IntEnum):
    NO_ERROR = 0
    PROTOCOL_ERROR = 1
    FLOW_CONTROL_ERROR = 3
    STREAM_CLOSED = 5
    FRAME_SIZE_ERROR = 6
    REFUSED_STREAM = 7
    CANCEL = 8
    COMPRESSION_ERROR = 9
    ENHANCE_YOUR_CALM = 11


class ProtocolError(Exception):
    """Ends the connection. The client is told the code and the reason."""

    def __init__(self, reason: str, code: Code = Code.PROTOCOL_ERROR) -> None:
        self.reason, self.code = reason, code


def frame(kind: int, flags: int, stream: int, payload: bytes | memoryview = b"") -> bytes:
    return HEAD.pack(len(payload) << 8 | kind, flags, stream) + payload


def unpadded(flags: int, payload: memoryview) -> memoryview:
    if not flags & PADDED:
        return payload
    if not payload or payload[0] >= len(payload):
        raise ProtocolError("a frame is shorter than its padding")
    return payload[1 : len(payload) - payload[0]]


def number_in(payload: memoryview, size: int = 4) -> int:
    if len(payload) != size:
        raise ProtocolError(f"a frame has {len(payload)} bytes where {size} are needed", Code.FRAME_SIZE_ERROR)
    return int.from_bytes(payload)
