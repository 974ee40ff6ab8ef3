"""uvicorn's HTTP protocol, plus what ASGI cannot tell an application, and errors in our form."""

import asyncio
from typing import Any

import httptools
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from service.api.errors import error_body


class Connection(HttpToolsProtocol):
    """A request finds it as `scope["state"]["connection"]`."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state: dict[str, Any] = {**self.app_state, "connection": self}

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.app_state = {}

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserError as error:
                self.send_400_response(str(error))
                return
            except httptools.HttpParserUpgrade as upgrade:
                if self.parser.get_method() == b"CONNECT":
                    self.send_400_response("CONNECT is for proxies")
                    return
                data = self._decline_upgrade() + data[upgrade.args[0] :]

    def _should_upgrade(self) -> bool:
        """Makes uvicorn leave alone a request that offers an upgrade, until `_decline_upgrade` has had it."""
        return True

    def _decline_upgrade(self) -> bytes:
        """The head without the offer, to be parsed anew. Java's client offers h2c, and httptools skips the body."""
        start = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        fields = [b"%b: %b" % field for field in self.headers if field[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
        return b"\r\n".join([start, *fields, b"", b""])

    def is_gone(self) -> bool:
        """Asking ASGI would take a task for each request."""
        return self.transport.is_closing()

    def unread_end(self, scope: Scope) -> bytes | None:
        """The rest of a body that arrived whole before its caller left. ASGI reports only the leaving."""
        cycle = self.cycle
        is_whole = (
            isinstance(cycle, RequestResponseCycle) and cycle.scope["state"] is scope["state"] and not cycle.more_body
        )
        return bytes(cycle.body) if is_whole else None

    def send_400_response(self, msg: str) -> None:
        body = error_body("invalid_http", "the request is not valid HTTP; check that the URL begins with http://")
        head = b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\n"
        self.transport.write(b"%bcontent-length: %d\r\n\r\n%b" % (head, len(body), body))
        self.transport.close()
