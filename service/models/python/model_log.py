"""What a Python model prints and logs, as lines of the server's log."""

import asyncio
import os
from collections.abc import Callable

from service.core import logs

_MODEL_LINES_PER_SECOND = 200
_LONGEST_LINE = 8192
_WRITERS: dict[str, Callable[..., None]] = {
    "debug": logs.debug,
    "info": logs.info,
    "warning": logs.warning,
    "error": logs.error,
}


class ModelLog:
    def __init__(self, model: str, version: int) -> None:
        self.owner = model, version
        self._names = {"model": model, "version": version}
        # In this second.
        self._lines = 0

    def write(self, level: str, event: str, **fields: object) -> None:
        if not self._lines:
            asyncio.get_running_loop().call_later(1, self._sum_up)
        self._lines += 1
        if self._lines <= _MODEL_LINES_PER_SECOND:
            _WRITERS.get(level, logs.info)(event, **self._names, **fields)

    def always(self, event: str, **fields: object) -> None:
        logs.warning(event, **self._names, **fields)

    def _sum_up(self) -> None:
        if self._lines > _MODEL_LINES_PER_SECOND:
            self.always("more lines from a Python model", count=self._lines - _MODEL_LINES_PER_SECOND)
        self._lines = 0


class Output:
    """Reads the pipe that a process has as its standard output and error, and closes it."""

    def __init__(self, descriptor: int, log: ModelLog) -> None:
        self.last_line = ""
        self._descriptor, self._log, self._rest = descriptor, log, b""
        os.set_blocking(descriptor, False)
        asyncio.get_running_loop().add_reader(descriptor, self._read)

    def close(self) -> None:
        self._read()
        self._write(self._rest)
        asyncio.get_running_loop().remove_reader(self._descriptor)
        os.close(self._descriptor)

    def _read(self) -> None:
        try:
            data = os.read(self._descriptor, 2**16)
        except BlockingIOError:
            return
        if not data:
            asyncio.get_running_loop().remove_reader(self._descriptor)
        *lines, rest = (self._rest + data).split(b"\n")
        self._rest = rest[:_LONGEST_LINE]
        for line in lines:
            self._write(line)

    def _write(self, line: bytes) -> None:
        if text := line[:_LONGEST_LINE].decode(errors="replace").rstrip():
            self.last_line = text
            self._log.write("info", "a Python model printed", text=text)
