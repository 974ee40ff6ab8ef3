"""Progress bars."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    Progress,
    SpinnerColumn,
    TextColumn,
    TimeRemainingColumn,
    TransferSpeedColumn,
)

Counted: TypeAlias = Callable[[Iterable[bytes]], Iterator[bytes]]


@contextmanager
def transfer(label: str, total_bytes: int | None, afterwards: str | None = None) -> Iterator[Counted]:
    """Gives a function that passes chunks through and counts them. Draws only on a terminal."""
    with Progress(
        SpinnerColumn(finished_text="·"),
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        DownloadColumn(),
        TransferSpeedColumn(),
        console=Console(stderr=True),
        disable=not sys.stderr.isatty(),
        redirect_stdout=False,
    ) as progress:
        task = progress.add_task(label, total=total_bytes)

        def counted(chunks: Iterable[bytes]) -> Iterator[bytes]:
            done = 0
            for chunk in chunks:
                yield chunk
                # A zip is slightly larger than the files that were announced.
                done = min(done + len(chunk), total_bytes or sys.maxsize)
                progress.update(task, completed=done)
            progress.update(task, description=afterwards, refresh=True)

        yield counted
        progress.update(task, description=label)


@contextmanager
def scoring(label: str) -> Iterator[Callable[[int, float], None]]:
    """Gives a function that takes rows that are done, and their share of the file. Draws only on a terminal."""
    with Progress(
        SpinnerColumn(finished_text="·"),
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[rows]:,} rows"),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        disable=not sys.stderr.isatty(),
        redirect_stdout=False,
    ) as progress:
        task = progress.add_task(label, total=1, rows=0)
        lock, done = threading.Lock(), 0

        def advance(rows: int, share: float) -> None:
            nonlocal done
            with lock:
                progress.update(task, advance=share, rows=(done := done + rows))

        yield advance
        progress.update(task, completed=1)
