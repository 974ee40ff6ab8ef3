"""How uvicorn is set up."""

import asyncio

import uvicorn

from service.api.front import Front
from service.config import Config

# Longer than the 60 s for which proxies commonly reuse a connection.
_KEEP_ALIVE_SECONDS = 75


def http_config(config: Config, front: Front, connection: type[asyncio.Protocol]) -> uvicorn.Config:
    return uvicorn.Config(
        front,
        interface="asgi3",
        http=connection,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
