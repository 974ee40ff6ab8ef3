"""Waiting within a request's deadline."""

import asyncio
import time
from collections.abc import Awaitable
from typing import TypeVar

from service.core.errors import deadline_passed

_Result = TypeVar("_Result")


async def until(deadline: float | None, work: Awaitable[_Result]) -> _Result:
    """Awaits `work`, and raises DeadlinePassed at `deadline`, which is a time.perf_counter value."""
    try:
        async with asyncio.timeout(deadline and deadline - time.perf_counter()):
            return await work
    except TimeoutError:
        raise deadline_passed() from None
