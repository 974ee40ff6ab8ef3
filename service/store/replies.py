"""The replies to requests that had an Idempotency-Key, kept for their repeats. Every function blocks."""

import time

from pydantic import BaseModel

from service.store import layout
from service.store.backend import Backend
from service.store.records import parsed

KEY_SECONDS = 24 * 3600
MOST_REPLIES = 10_000
MOST_REPLY_BYTES = 2**18


class StoredReply(BaseModel):
    # A digest of the request, which tells it from another with the same key.
    request: str
    time: int
    status: int
    headers: dict[str, str] = {}
    # None if it was too large to keep.
    body: str | None = None


def read(backend: Backend, key_digest: str) -> StoredReply | None:
    reply = parsed(StoredReply, backend.read(layout.reply(key_digest)))
    return None if reply is None or has_expired(reply.time) else reply


def write(backend: Backend, key_digest: str, reply: StoredReply) -> None:
    backend.replace(layout.reply(key_digest), reply.model_dump_json().encode())


def trim(backend: Backend) -> None:
    times = backend.times(layout.REPLIES)
    for rank, key in enumerate(sorted(times, key=times.__getitem__, reverse=True)):
        if rank >= MOST_REPLIES or has_expired(times[key]):
            backend.delete(key)


def has_expired(written: float) -> bool:
    return time.time() - written > KEY_SECONDS
