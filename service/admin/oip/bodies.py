"""Reads the bodies of the protocol's control routes, which may be compressed."""

import asyncio

from fastapi import Request

from service.codecs.compression import coding_of, expand
from service.http import bodies


async def read_body(request: Request, limit: int, setting: str | None = None) -> bytes:
    """Returns the decompressed body. The limit applies both before and after decompression."""
    headers = dict(request.scope["headers"])
    coding = coding_of(headers.get(b"content-encoding", b""))
    bodies.check_length(headers, limit, setting)
    body = await bodies.read_body(request.scope, request.receive, limit, setting)
    if coding and body:
        body = await asyncio.to_thread(expand, body, coding, limit, setting)
        request.scope["hold_bytes"](len(body))
    return body
