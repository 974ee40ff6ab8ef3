"""Reads request bodies up to a limit, and tells their format and the one that the caller accepts."""

from collections.abc import AsyncIterator
from functools import lru_cache
from typing import NamedTuple

from starlette.types import Receive, Scope

from service.codecs.npy import NPY, NPZ
from service.codecs.tables.formats import TABLE_TYPES
from service.core.errors import CallerGone, NotAcceptable, TooLarge, Unreadable

JSON = "application/json"
# Unlike an upload, a load is held in memory.
_MOST_LOAD_BYTES = 2**30


class Limit(NamedTuple):
    size: int
    # The setting that raises it, if any does.
    setting: str | None


def load_limit(max_upload_bytes: int) -> Limit:
    return (
        Limit(max_upload_bytes, "max_upload_mb")
        if max_upload_bytes < _MOST_LOAD_BYTES
        else Limit(_MOST_LOAD_BYTES, None)
    )


def too_large(limit: int, setting: str | None) -> TooLarge:
    remedy = f"send less, or raise {setting}" if setting else "send less"
    return TooLarge("body_too_large", f"the body is over the limit of {limit} bytes; {remedy}")


def declared_length(headers: dict[bytes, bytes]) -> int:
    # The parser allows any number of leading zeros, and `int` does not.
    return int(headers.get(b"content-length", b"").lstrip(b"0") or 0)


def check_length(headers: dict[bytes, bytes], limit: int, setting: str | None) -> None:
    if declared_length(headers) > limit:
        raise too_large(limit, setting)


def check_headers(headers: dict[bytes, bytes], limit: int, setting: str | None) -> None:
    check_length(headers, limit, setting)
    if headers.get(b"content-encoding", b"identity").lower() != b"identity":
        raise Unreadable("invalid_request", "the body has a Content-Encoding; send it uncompressed")


async def chunks(
    scope: Scope, receive: Receive, limit: int, setting: str | None, size: int = 0
) -> AsyncIterator[bytes]:
    """Yields the body's chunks, and raises TooLarge past `limit`. `size` is how much has been read already."""
    while True:
        message = await receive()
        is_connected = message["type"] == "http.request"
        chunk = message["body"] if is_connected else scope["state"]["connection"].unread_end(scope)
        if chunk is None:
            raise CallerGone
        size += len(chunk)
        if size > limit:
            raise too_large(limit, setting)
        yield chunk
        if not message.get("more_body"):
            return


async def read_body(scope: Scope, receive: Receive, limit: int, setting: str | None = None) -> bytes:
    # Most bodies arrive in one piece, and are spared the generator.
    message = await receive()
    if message["type"] != "http.request":
        raise CallerGone
    first: bytes = message["body"]
    if len(first) > limit:
        raise too_large(limit, setting)
    if not message["more_body"]:
        return first
    return b"".join([first, *[chunk async for chunk in chunks(scope, receive, limit, setting, len(first))]])


@lru_cache(maxsize=64)
def media_type_of(content_type: bytes) -> str:
    return content_type.partition(b";")[0].strip().lower().decode("latin-1")


@lru_cache(maxsize=64)
def reply_type(accept: bytes) -> str:
    """The best of the types that `Accept` names. JSON is the default, and loses a tie."""
    quality: dict[str, float] = {}
    for offer in accept.lower().split(b","):
        _, _, weight = offer.replace(b" ", b"").partition(b";q=")
        quality[media_type_of(offer)] = float(weight) if weight.replace(b".", b"", 1).isdigit() else 1
    if quality.keys() == {NPY}:
        raise NotAcceptable("not_acceptable", f"npy cannot hold named outputs; send `Accept: {NPZ}`, or ask for JSON")
    best = max((NPZ, *TABLE_TYPES, JSON), key=lambda media_type: quality.get(media_type, 0))
    return best if quality.get(best) else JSON


def prefers_npz(accept: bytes) -> bool:
    return reply_type(accept) == NPZ
