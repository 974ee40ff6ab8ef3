"""Hands the short pieces of work of one iteration of the event loop to a thread together."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Generic, TypeVar

_Result = TypeVar("_Result")


class Gatherer(Generic[_Result]):
    """A hand-off costs more than tokenizing a sentence, and requests that arrive together reach the queue together."""

    def __init__(self, threads: Executor) -> None:
        self._threads = threads
        self._waiting: dict[asyncio.Future[_Result], Callable[[], _Result]] = {}

    def run(self, work: Callable[[], _Result]) -> asyncio.Future[_Result]:
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._flush, loop)
        self._waiting[future := loop.create_future()] = work
        return future

    def _flush(self, loop: asyncio.AbstractEventLoop) -> None:
        waiting, self._waiting = self._waiting, {}

        def work_off() -> None:
            loop.call_soon_threadsafe(settle, [_attempt(work) for work in waiting.values()])

        def settle(results: list[_Result | BaseException]) -> None:
            for future, result in zip(waiting, results, strict=True):
                if future.done():
                    continue
                if isinstance(result, BaseException):
                    future.set_exception(result)
                else:
                    future.set_result(result)

        self._threads.submit(work_off)


def _attempt(work: Callable[[], _Result]) -> _Result | BaseException:
    try:
        return work()
    except BaseException as error:
        return error
