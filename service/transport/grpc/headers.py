"""Blocks of HTTP/2 headers, which hold a call's metadata."""

import re
from collections.abc import Iterable
from typing import NamedTuple, cast

import hpack

from service.transport.grpc.frames import Code, ProtocolError

Field = tuple[bytes, bytes]

# Larger metadata fails its call.
MOST_METADATA_BYTES = 2**14
# A larger block is not decoded. That ends the connection, since the next block may refer to it.
MOST_BLOCK_BYTES = 2**16
# What HTTP/2 adds to the size of each field.
_FIELD_OVERHEAD = 32
_PSEUDO_HEADERS = frozenset([b":method", b":scheme", b":authority", b":path"])
_NAMES = re.compile(rb"[!-9;-@\[-~]*")
_LINE_BREAK_OR_NUL = re.compile(rb"[\0\r\n]")


class Head(NamedTuple):
    # The last value of each name. Calls may share it.
    fields: dict[bytes, bytes]
    size: int
    is_well_formed: bool


class Decoder:
    """Each connection has one, and must give it every block in order."""

    def __init__(self) -> None:
        self._decoder = hpack.Decoder(MOST_BLOCK_BYTES)
        self._last: tuple[bytes, Head] | None = None

    def decode(self, block: bytes) -> Head:
        # A client soon repeats one block. Its meaning depends only on the table, so it holds if that did not change.
        if self._last is not None and self._last[0] == block:
            return self._last[1]
        table = self._table()
        try:
            head = _head_of(cast(list[Field], self._decoder.decode(block, raw=True)))
        except hpack.OversizedHeaderListError:
            raise block_too_large() from None
        except hpack.HPACKError:
            raise ProtocolError("a block of headers is damaged", Code.COMPRESSION_ERROR) from None
        self._last = (block, head) if table == self._table() else None
        return head

    def _table(self) -> tuple[object, ...]:
        return self._decoder.header_table_size, *self._decoder.header_table.dynamic_entries


def _head_of(fields: list[Field]) -> Head:
    """Checks the form of a request's fields, by sections 8.2.1 and 8.3 of RFC 9113."""
    by_name, names = dict(fields), [name for name, _ in fields]
    pseudo, values = _PSEUDO_HEADERS.intersection(by_name), b"".join([value for _, value in fields])
    is_well_formed = (
        b"" not in by_name
        # The other names have no colon, so each pseudo-header must come once, and before them.
        and _NAMES.fullmatch(b"".join(names[len(pseudo) :])) is not None
        and _LINE_BREAK_OR_NUL.search(values) is None
    )
    return Head(by_name, sum(map(len, names)) + len(values) + _FIELD_OVERHEAD * len(fields), is_well_formed)


def block_too_large() -> ProtocolError:
    return ProtocolError(f"the metadata is over {MOST_BLOCK_BYTES} bytes", Code.ENHANCE_YOUR_CALM)


def encode(fields: Iterable[Field]) -> bytes:
    """The block sets the table's size to 0, so it can be sent on any connection, at any time."""
    encoder = hpack.Encoder()
    encoder.header_table_size = 0
    return encoder.encode(fields, huffman=False)
