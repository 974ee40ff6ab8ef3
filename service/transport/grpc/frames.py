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
ENABLE_PUSH, MAX_CONCURRENT_STREAMS, INITIAL_WINDOW_SIZE, MAX_FRAME_SIZE, MAX_HEADER_LIST_SIZE = range(2, 7)

DEFAULT_WINDOW = 2**16 - 1
DEFAULT_FRAME_BYTES = 2**14
# The highest number of a stream, and the largest window.
LARGEST = 2**31 - 1

_SIZES = {PRIORITY: 5, RST_STREAM: 4, PING: 8, WINDOW_UPDATE: 4}
_PRIORITY_BYTES, _LEAST_GOAWAY_BYTES = 5, 8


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


def unpadded(flags: int, payload: memoryview, skipped: int = 0) -> memoryview:
    start, end = skipped, len(payload)
    if flags & PADDED:
        start, end = start + 1, end - int.from_bytes(payload[:1])
    if start > end:
        raise ProtocolError("a frame is shorter than its padding and priority")
    return payload[start:end]


def block_in(flags: int, payload: memoryview) -> memoryview:
    """Returns the start of the block of headers in a HEADERS frame."""
    return unpadded(flags, payload, _PRIORITY_BYTES if flags & HAS_PRIORITY else 0)


def check_control(kind: int, flags: int, stream: int, size: int) -> None:
    """Checks the form of a frame that is neither data nor headers. One of an unknown kind passes."""
    if kind == PUSH_PROMISE or kind in ((SETTINGS, PING, GOAWAY) if stream else (PRIORITY, RST_STREAM)):
        raise ProtocolError("a frame is not allowed on its stream")
    if (
        size != _SIZES.get(kind, size)
        or (kind == GOAWAY and size < _LEAST_GOAWAY_BYTES)
        or (kind == SETTINGS and (size if flags & ACK else size % SETTING.size))
    ):
        raise ProtocolError(f"a frame of kind {kind} cannot have {size} bytes", Code.FRAME_SIZE_ERROR)


def settings_in(payload: memoryview) -> dict[int, int]:
    settings = dict(SETTING.iter_unpack(payload))
    if settings.get(ENABLE_PUSH, 0) > 1 or not 2**14 <= settings.get(MAX_FRAME_SIZE, 2**14) < 2**24:
        raise ProtocolError("a setting is out of range")
    check_window(settings.get(INITIAL_WINDOW_SIZE, 0))
    return settings


def check_window(size: int) -> None:
    if size > LARGEST:
        raise ProtocolError(f"a window is over {LARGEST} bytes", Code.FLOW_CONTROL_ERROR)
