"""Gives a version that stays busy on the CPU a second session with one thread, so that each core runs by itself.

onnxruntime fixes a session's threads when it is built, and several runs that share them hold each other up. The second
session costs another copy of the weights, so it is opened only under load and where the memory budget has room.
"""

import asyncio
import time

from service.catalog.loader import Loader
from service.core import logs
from service.models.registry import Registry

# The session is opened once the runs that wanted it have taken this long within one period.
_PERIOD_SECONDS, _BUSY_SECONDS = 0.5, 0.2
_IDLE_SECONDS, _RETRY_SECONDS = 300, 30


async def follow_load(registry: Registry, loader: Loader) -> None:
    while True:
        await asyncio.sleep(_PERIOD_SECONDS)
        await adjust(registry, loader, time.perf_counter())


async def adjust(registry: Registry, loader: Loader, now: float) -> None:
    for name, number, servable in registry.onnx_versions():
        single = servable.pool.single_threaded
        seconds, single.wanted_seconds = single.wanted_seconds, 0
        if now - single.last_wanted > _IDLE_SECONDS:
            loader.close_single_threaded(servable.pool)
        elif seconds > _BUSY_SECONDS and single.session is None and now >= single.not_before:
            try:
                if await loader.open_single_threaded(servable.pool):
                    logs.info("second session opened", model=name, version=number)
            except Exception as error:
                # The version answers without it, so no failure here may stop the server.
                single.not_before = now + _RETRY_SECONDS
                logs.warning("no second session", model=name, version=number, reason=str(error))
