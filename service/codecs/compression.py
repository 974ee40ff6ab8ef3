"""gzip and deflate, as HTTP names them."""

import zlib
from functools import lru_cache

from service.core.errors import TooLarge, Unreadable, quote

_WINDOW_BITS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}
# Higher levels take several times as long, and tensors shrink little more.
_LEVEL = 1
# The most that deflate can make of one byte.
MOST_EXPANSION = 1032


def coding_of(header: bytes) -> bytes | None:
    """Returns the coding that a Content-Encoding header names, or None for a plain body. Raises if unsupported."""
    coding = header.strip().lower()
    if coding in _WINDOW_BITS:
        return coding
    if coding in (b"", b"identity"):
        return None
    shown = quote(header.decode(errors="replace"))
    raise Unreadable("invalid_request", f"the Content-Encoding {shown} is not supported; use gzip, deflate or none")


def expand(body: bytes, coding: bytes, limit: int, setting: str | None) -> bytes:
    stream = zlib.decompressobj(_WINDOW_BITS[coding])
    try:
        expanded = stream.decompress(body, limit + 1)
    except zlib.error:
        raise _not_compressed(coding) from None
    if len(expanded) > limit:
        remedy = f"send less, or raise {setting}" if setting else "send less"
        raise TooLarge("body_too_large", f"the body expands to over the limit of {limit} bytes; {remedy}")
    if not stream.eof or stream.unused_data:
        raise _not_compressed(coding)
    return expanded


def compress(body: bytes, coding: bytes) -> bytes:
    return zlib.compress(body, _LEVEL, _WINDOW_BITS[coding])


@lru_cache(maxsize=64)
def preferred_coding(accept_encoding: bytes) -> bytes | None:
    best, best_weight = None, 0.0
    for entry in accept_encoding.lower().split(b","):
        coding, _, text = (part.strip() for part in entry.partition(b";"))
        try:
            weight = float(text.removeprefix(b"q=") or 1)
        except ValueError:
            continue
        if weight > best_weight and (coding in _WINDOW_BITS or coding == b"identity"):
            best, best_weight = coding, weight
    return None if best == b"identity" else best


def _not_compressed(coding: bytes) -> Unreadable:
    return Unreadable(
        "invalid_request", f"the body is not one whole {coding.decode()} stream; send it so, or drop Content-Encoding"
    )
