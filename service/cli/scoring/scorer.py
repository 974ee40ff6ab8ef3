"""Sends a block of rows to the server, in pieces of a size that the model answers promptly."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import pyarrow as pa

from service.cli.client import Client, Refused
from service.cli.scoring.sources import Block
from service.cli.terminal import CliError
from service.codecs.npy import NPZ, write_npz
from service.codecs.outputs import dump_strictly
from service.codecs.tables.formats import ARROW
from service.core.tensors import Feeds

PIECES_AT_ONCE = 2
_FIRST_ROWS = 64
_PIECE_SECONDS = 1
# A smaller piece may avoid these, or else shows which row is the cause.
_CODES_OF_ROWS = ("run_failed", "invalid_value")
_STATUSES_OF_SIZE = (413, 504)


class Scorer:
    """`advance` hears of each piece's rows, and their share of the file."""

    def __init__(
        self,
        client: Client,
        query: dict[str, Any],
        as_text: bool,
        most_rows: int,
        advance: Callable[[int, float], None],
    ) -> None:
        self._client, self._query, self._as_text, self._advance = client, query, as_text, advance
        # The threads share these without a lock, since any size gives the same answers.
        self._rows, self._most_rows = min(_FIRST_ROWS, most_rows), most_rows
        self._ended = threading.Event()
        self._names: list[str] | None = None
        self.devices: set[str] = set()

    def score(self, blocks: Iterable[Block]) -> Generator[tuple[Block, pa.Table]]:
        """Yields each block with its answers, in order."""
        sent = deque[tuple[Block, Future[pa.Table]]]()
        with ThreadPoolExecutor(PIECES_AT_ONCE) as threads:
            try:
                for block in blocks:
                    sent.append((block, threads.submit(self._score, block)))
                    # One more is ready, so that the server never waits for the file.
                    if len(sent) > PIECES_AT_ONCE + 1:
                        block, answers = sent.popleft()
                        yield block, answers.result()
                for block, answers in sent:
                    yield block, answers.result()
            finally:
                self._ended.set()

    def _score(self, block: Block) -> pa.Table:
        parts, start, most = list[pa.Table](), 0, block.rows
        while start < block.rows and not self._ended.is_set():
            rows, began = min(self._rows, most, block.rows - start), time.monotonic()
            try:
                parts.append(self._ask({name: each[start : start + rows] for name, each in block.feeds.items()}, rows))
            except CliError as error:
                if rows == 1 or not _depends_on_rows(error):
                    first = block.first_row + start
                    where = f"row {first}" if rows == 1 else f"rows {first} to {first + rows - 1}"
                    raise CliError(f"{where}: {error}") from None
                most = (rows + 1) // 2
                continue
            start += rows
            self._advance(rows, block.share * rows / block.rows)
            prompt = rows * _PIECE_SECONDS / max(time.monotonic() - began, 1e-3)
            self._rows = max(1, int(min(prompt, 8 * self._rows, self._most_rows)))
        return pa.concat_tables(parts)

    def _ask(self, feeds: Feeds, rows: int) -> pa.Table:
        content, media_type = self._body(feeds)
        headers = {"Content-Type": media_type, "Accept": ARROW}
        request = {"params": self._query, "headers": headers, "content": content}
        reply = self._client.patient_call("POST", "predict", unwanted=self._ended, **request)
        if reply.headers.get("content-type") != ARROW:
            raise self._client.stranger(reply)
        self.devices.update(reply.headers.get("x-device", "").split(","))
        table = pa.ipc.open_stream(reply.content).read_all()
        self._names = self._names or table.column_names
        if len(table) != rows or table.column_names != self._names:
            raise CliError("the model does not give each row one answer of one width; name other --outputs")
        return table

    def _body(self, feeds: Feeds) -> tuple[bytes, str]:
        if self._as_text:
            (texts,) = feeds.values()
            return dump_strictly(lambda convert: {"text": convert(texts.ravel())}), "application/json"
        if not any(each.dtype.hasobject for each in feeds.values()):
            return write_npz(feeds), NPZ
        # npz would pad every text to the longest.
        body = dump_strictly(lambda convert: {"inputs": {name: convert(each) for name, each in feeds.items()}})
        return body, "application/json"


def _depends_on_rows(error: CliError) -> bool:
    return isinstance(error, Refused) and (error.status in _STATUSES_OF_SIZE or error.code in _CODES_OF_ROWS)
