"""uvicorn's HTTP protocol, plus the two things that ASGI cannot tell an application."""

import asyncio
from typing import Any

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from service.api.errors import error_body


class Connection(HttpToolsProtocol):
    """A request finds it as `scope["state"]["connection"]`."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state: dict[str, Any] = {**self.app_state, "connection": self}

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.app_state = {}

    def is_gone(self) -> bool:
        """Asking ASGI would take a task for each request."""
        return self.transport.is_closing()

    def unread_end(self, scope: Scope) -> bytes | None:
        """The rest of a body that arrived whole before its caller left. ASGI reports only the leaving."""
        cycle = self.cycle
        return bytes(cycle.body) if cycle.scope["state"] is scope["state"] and not cycle.more_body else None

    def send_400_response(self, msg: str) -> None:
        body = error_body("invalid_http", "the request is not valid HTTP; check that the URL begins with http://")
        head = b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\n"
        self.transport.write(b"%bcontent-length: %d\r\n\r\n%b" % (head, len(body), body))
        self.transport.close()
