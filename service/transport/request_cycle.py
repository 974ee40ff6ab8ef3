"""One request that skips ASGI, and the writing of its reply."""

import asyncio
import time
from contextlib import closing
from dataclasses import dataclass

from uvicorn.protocols.http.httptools_impl import STATUS_LINE

from service.http.errors import Headers, Reply
from service.inference.in_flight import PIECE_BYTES
from service.inference.inference import Inference
from service.protocols.routes import Head, HttpCall
from service.transport.connection import Connection

# A larger inline batch would outgrow the CPU's caches and save no more work.
_MOST_TOGETHER = 64
_RETRY_WAIT_SECONDS = 0.02


@dataclass(slots=True, frozen=True)
class ParsedHead(Head):
    """A request head, with everything that can be derived from it computed once."""

    length: int
    # Whether the route can `parse` its body at once.
    is_plain: bool
    # The reply's header lines that depend on the request's headers.
    echoed: bytes


def header_lines(*fields: tuple[bytes, bytes]) -> bytes:
    return b"".join(b"%b: %b\r\n" % field for field in fields)


class _ReplyStart:
    """Caches a reply's status line and headers, since most replies use the same header lists as the one before."""

    status, defaults, fields, text = 0, Headers(), Headers(), b""

    def make(self, reply: Reply, defaults: Headers) -> None:
        self.status, self.defaults, self.fields = reply.status, defaults, reply.headers
        self.text = STATUS_LINE[reply.status] + header_lines(*defaults, *reply.headers)


_start = _ReplyStart()


class RequestCycle(HttpCall):
    """Stands in for uvicorn's request cycle, and has the attributes that uvicorn's protocol reads from it."""

    head: ParsedHead
    response_started = response_complete = disconnected = False
    keep_alive = True
    # uvicorn sets it when the connection is lost, and nothing waits for it.
    message_event = asyncio.Event()

    def __init__(self, connection: Connection, head: ParsedHead, body: bytes) -> None:
        self.connection, self.head, self.body, self.started = connection, head, body, time.perf_counter()

    def is_gone(self) -> bool:
        return self.connection.transport.is_closing()

    def read_in_a_task(self) -> None:
        self.adopt(asyncio.create_task(self.head.route.read_and_submit(self)))

    def adopt(self, task: asyncio.Task[None]) -> None:
        # The end of a drain cancels these.
        self.connection.tasks.add(task)
        task.add_done_callback(self.connection.tasks.discard)

    def complete(self, reply: Reply) -> None:
        connection, body = self.connection, reply.body
        self.response_started, self.body = True, b""
        if connection.transport.is_closing():
            self.response_complete = True
            return
        # uvicorn replaces its default headers whenever they change.
        defaults = connection.server_state.default_headers
        if reply.headers is not _start.fields or defaults is not _start.defaults or reply.status != _start.status:
            _start.make(reply, defaults)
            # No two refusals share their headers, so each passes here.
            if reply.status == 503:
                connection.last_refused = connection.requests
        lines = self.head.echoed if self.keep_alive else self.head.echoed + b"connection: close\r\n"
        if self.head.wants_timing or self.given_id:
            lines += header_lines(*self.own_headers())
        if len(body) <= PIECE_BYTES:
            connection.transport.write(b"%b%bcontent-length: %d\r\n\r\n%b" % (_start.text, lines, len(body), body))
            self._end()
        else:
            connection.transport.write(b"%b%bcontent-length: %d\r\n\r\n" % (_start.text, lines, len(body)))
            self.adopt(asyncio.create_task(self._write_in_pieces(body)))

    async def _write_in_pieces(self, body: bytes) -> None:
        with closing(self.head.route.inference.in_flight.pieces(body)) as pieces:
            for piece in pieces:
                await self.connection.flow.drain()
                if self.is_gone():
                    break
                self.connection.transport.write(piece)
        self._end()

    def _end(self) -> None:
        self.response_complete = True
        if not self.keep_alive:
            self.connection.transport.close()
        self.connection.on_response_complete()


class RequestCollector:
    """Parses the requests of one iteration of the event loop together, which is faster than between reads."""

    def __init__(self, inference: Inference) -> None:
        self._inference = inference
        self._cycles: list[RequestCycle] = []
        self._retries: list[RequestCycle] = []

    def add(self, cycle: RequestCycle) -> None:
        """Call it once the whole body has arrived."""
        if not self._cycles:
            asyncio.get_running_loop().call_soon(self._submit)
        self._cycles.append(cycle)
        if len(self._cycles) >= _MOST_TOGETHER:
            self._submit()

    def _submit(self) -> None:
        cycles, self._cycles, predictions, shedding_until = self._cycles, [], [], self._inference.shedding.until
        for cycle in cycles:
            if cycle.started < shedding_until:
                self._read_under_overload(cycle)
                continue
            try:
                # Every turn takes the slower path, so that none overtakes an earlier turn that is refused there.
                if cycle.head.is_plain and (prediction := cycle.head.route.parse(cycle)).sequence is None:
                    predictions.append(prediction)
                    continue
            except Exception:
                # Reading it again gives the error.
                pass
            cycle.read_in_a_task()
        self._inference.submit(predictions, at_once=True)

    def _read_under_overload(self, cycle: RequestCycle) -> None:
        connection = cycle.connection
        # What may be a sequence's turn keeps its place among the others.
        if not cycle.head.is_plain or b"sequence" in cycle.body or b"sequence" in cycle.head.query:
            cycle.read_in_a_task()
        elif connection.last_refused != connection.requests - 1:
            _refuse_or_read(cycle)
        else:
            # Retries are gathered, since a model's run empties the CPU's caches between two that come apart.
            if not self._retries:
                asyncio.get_running_loop().call_later(_RETRY_WAIT_SECONDS, self._read_retries)
            cycle.enter("queue")
            self._retries.append(cycle)

    def _read_retries(self) -> None:
        retries, self._retries = self._retries, []
        for cycle in retries:
            _refuse_or_read(cycle)


def _refuse_or_read(cycle: RequestCycle) -> None:
    if not cycle.head.route.refuse_if_full(cycle):
        cycle.read_in_a_task()
