"""HTTP/2's header compression, from RFC 7541. Requests are decoded in full, and replies are sent uncompressed."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache

Field = tuple[bytes, bytes]

_TABLE_BYTES, _ENTRY_OVERHEAD = 4096, 32
_MOST_INTEGER_BITS = 28
_LONGEST_CACHED_BYTES = 256
# Appendix A.
_STATIC_TABLE = [
    (name, value)
    for name, _, value in (
        entry.replace(b"+", b" ").partition(b"=")
        for entry in b"""
        :authority :method=GET :method=POST :path=/ :path=/index.html :scheme=http :scheme=https :status=200
        :status=204 :status=206 :status=304 :status=400 :status=404 :status=500 accept-charset
        accept-encoding=gzip,+deflate accept-language accept-ranges accept access-control-allow-origin age allow
        authorization cache-control content-disposition content-encoding content-language content-length
        content-location content-range content-type cookie date etag expect expires from host if-match
        if-modified-since if-none-match if-range if-unmodified-since last-modified link location max-forwards
        proxy-authenticate proxy-authorization range referer refresh retry-after server set-cookie
        strict-transport-security transfer-encoding user-agent vary via www-authenticate
        """.split()
    )
]
# Appendix B, as the length of each byte's code in base 32. The code is canonical, so the lengths determine it.
_CODE_LENGTHS = (
    "dnsssssssoussussssssssusssssssss6aacd68baa8b8666555666666678f6ca"
    "d67777777777777777777777878djde6f56565666577666567655677777fbeds"
    "kmkkmmmnmnnnnnonoomnonnnnlmnmnnomlkmmnnlnmmolmnnllmlnmnnkmmmnmmn"
    "qqkjmnmpqqqrrqopjlqrrqrollqqsrrrkoklmllnmmppooqnqrqqrrrrrsrrrrrq"
)


class HpackError(Exception):
    """After this, the connection's table is unknown."""


class Decoder:
    """Each connection has one, and must give it every block in order."""

    def __init__(self) -> None:
        self._table = deque[Field]()
        self._size, self._capacity = 0, _TABLE_BYTES
        # A client soon sends the same block for every call. It means the same until the table changes.
        self._last: tuple[bytes, dict[bytes, bytes]] | None = None
        self._changes = 0

    def decode(self, block: bytes) -> dict[bytes, bytes]:
        """Returns the last value of each name."""
        if self._last is not None and self._last[0] == block:
            return self._last[1].copy()
        changes = self._changes
        try:
            fields = dict(self._fields(block))
        except IndexError:
            raise HpackError("a header is cut off, or is not in the table") from None
        self._last = (block, fields.copy()) if changes == self._changes else None
        return fields

    def _fields(self, block: bytes) -> Iterator[Field]:
        at = 0
        while at < len(block):
            first = block[at]
            if first & 0x80:
                index, at = _integer(block, at, 0x7F)
                yield self._entry(index)
            elif first & 0xE0 == 0x20:
                self._capacity, at = _integer(block, at, 0x1F)
                if self._capacity > _TABLE_BYTES:
                    raise HpackError("the table of headers is too large")
                self._evict()
            else:
                is_indexed = first & 0x40
                index, at = _integer(block, at, 0x3F if is_indexed else 0x0F)
                name, at = (self._entry(index)[0], at) if index else _string(block, at)
                value, at = _string(block, at)
                if is_indexed:
                    self._table.appendleft((name, value))
                    self._size += len(name) + len(value) + _ENTRY_OVERHEAD
                    self._evict()
                yield name, value

    def _entry(self, index: int) -> Field:
        if not index:
            raise IndexError
        return _STATIC_TABLE[index - 1] if index <= len(_STATIC_TABLE) else self._table[index - len(_STATIC_TABLE) - 1]

    def _evict(self) -> None:
        """Follows every change of the table."""
        self._changes += 1
        while self._size > self._capacity:
            self._size -= sum(map(len, self._table.pop())) + _ENTRY_OVERHEAD


def encode(fields: Iterable[Field]) -> bytes:
    """The block first sets the table's size to 0, which meets any limit that the client may have set."""
    return b"\x20" + b"".join(b"\0" + _literal(name) + _literal(value) for name, value in fields)


def _literal(text: bytes) -> bytes:
    if len(text) < 0x7F:
        return bytes([len(text)]) + text
    length, rest = [0x7F], len(text) - 0x7F
    while rest > 0x7F:
        length.append(rest & 0x7F | 0x80)
        rest >>= 7
    return bytes([*length, rest]) + text


def _integer(block: bytes, at: int, mask: int) -> tuple[int, int]:
    """Returns the integer that begins in the masked bits of that byte, and the position after it."""
    if (number := block[at] & mask) < mask:
        return number, at + 1
    for shift in range(0, _MOST_INTEGER_BITS, 7):
        at += 1
        number += (block[at] & 0x7F) << shift
        if not block[at] & 0x80:
            return number, at + 1
    raise HpackError("a number in the headers is too large")


def _string(block: bytes, at: int) -> tuple[bytes, int]:
    length, start = _integer(block, at, 0x7F)
    if len(text := block[start : start + length]) < length:
        raise IndexError
    if block[at] & 0x80:
        text = _cached_huffman(text) if length <= _LONGEST_CACHED_BYTES else _huffman(text)
    return text, start + length


def _bytes_by_code() -> dict[str, int]:
    found, code, previous = {}, -1, 0
    for length, byte in sorted((int(digit, 32), byte) for byte, digit in enumerate(_CODE_LENGTHS)):
        code, previous = (code + 1) << (length - previous), length
        found[f"{code:0{length}b}"] = byte
    return found


_BYTE_BY_CODE = _bytes_by_code()
_CODE = re.compile("|".join(_BYTE_BY_CODE))


def _huffman(coded: bytes) -> bytes:
    # The leading 1 keeps the zeros after it.
    bits = f"{int.from_bytes(bytes([1]) + coded):b}"[1:]
    codes = _CODE.findall(bits)
    padding = len(bits) - sum(map(len, codes))
    if padding > 7 or bits != "".join(codes) + "1" * padding:
        raise HpackError("a header is not in the Huffman code")
    return bytes(map(_BYTE_BY_CODE.__getitem__, codes))


_cached_huffman = lru_cache(maxsize=1024)(_huffman)
