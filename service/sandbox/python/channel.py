"""The process's end of its connection to the worker."""

from __future__ import annotations

import itertools
import select
import socket
import threading
from collections import deque
from typing import Any, Callable

from .wire import LENGTHS, Block, Item, new_buffer, note, pack, read_frame, unpack, write_frame

# Further calls to other models wait for one of these to end.
MOST_CALLS = 64


class Channel:
    """Any thread may use it. One of those that wait reads for all, so no message passes through a thread of its own."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._socket.setblocking(True)
        self._readable = select.poll()
        self._readable.register(descriptor, select.POLLIN)
        self._sending, self._changed = threading.Lock(), threading.Condition()
        self._permits, self._call_ids = threading.Semaphore(MOST_CALLS), itertools.count()
        self._is_being_read = self._is_closed = False
        self._commands: deque[tuple[str, list[Item]]] = deque()
        self._replies: dict[int, Item] = {}
        # The places in the current batch of the requests that nobody waits for.
        self._cancelled: set[int] = set()

    def send(self, kind: str, blocks: list[Block]) -> None:
        buffers = write_frame(kind, blocks)
        with self._sending:
            for buffer in buffers:
                self._socket.sendall(buffer)

    def tell(self, kind: str, **fields: Any) -> None:
        self.send(kind, note(**fields))

    def next_command(self) -> tuple[str, list[Item]]:
        """Raises EOFError once the worker has closed the connection."""
        self._wait_for(lambda: bool(self._commands))
        return self._commands.popleft()

    def ask(self, kind: str, fields: dict[str, Any], tensors: dict[str, Any]) -> Item:
        with self._permits:
            call = next(self._call_ids)
            self.send(kind, [pack([Item({**fields, "call": call}, tensors)])])
            self._wait_for(lambda: call in self._replies)
            return self._replies.pop(call)

    def is_cancelled(self, place: int) -> bool:
        self._wait_for(lambda: self._is_closed or self._is_being_read or not self._readable.poll(0))
        return self._is_closed or place in self._cancelled

    def _wait_for(self, is_done: Callable[[], bool]) -> None:
        with self._changed:
            while not is_done():
                if self._is_closed:
                    raise EOFError("the server has closed the connection")
                if self._is_being_read:
                    self._changed.wait()
                    continue
                self._is_being_read = True
                self._changed.release()
                try:
                    message = self._read()
                finally:
                    self._changed.acquire()
                    self._is_being_read = False
                    self._changed.notify_all()
                self._accept(*message)

    def _accept(self, kind: str, items: list[Item]) -> None:
        if kind == "closed":
            self._is_closed = True
        elif kind == "reply":
            self._replies[items[0].fields["call"]] = items[0]
        elif kind == "cancel":
            self._cancelled.update(items[0].fields["places"])
        else:
            self._cancelled.clear()
            self._commands.append((kind, items))

    def _read(self) -> tuple[str, list[Item]]:
        try:
            header_size, size = LENGTHS.unpack(self._fill(memoryview(bytearray(LENGTHS.size))))
            kind, blocks = read_frame(self._fill(new_buffer(header_size + size)), header_size)
        except ConnectionError:
            return "closed", []
        items = []
        for block in blocks:
            stacked = unpack(block).items()
            for index, fields in enumerate(block.fields):
                items.append(Item(fields, {name: array[index, ...] for name, array in stacked}))
        return kind, items

    def _fill(self, buffer: memoryview) -> memoryview:
        filled = 0
        while filled < len(buffer):
            count = self._socket.recv_into(buffer[filled:], 0, socket.MSG_WAITALL)
            if not count:
                raise ConnectionResetError
            filled += count
        return buffer
