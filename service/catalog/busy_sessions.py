"""Gives a version that stays busy on the CPU a second session with one thread, so that each core runs by itself.

onnxruntime fixes a session's threads when it is built, and several runs that share them hold each other up. The second
session costs another copy of the weights, so it is opened only under load and where the memory budget has room.
"""

import asyncio
import time

from service.catalog.loader import Loader
from service.core import logs
from service.core.errors import ServiceError
from service.core.tensors import Feeds
from service.models.registry import Registry
from service.models.servable import Servable
from service.runtime.agreement import first_disagreement, tolerances
from service.runtime.session import Cancellation, Session, SessionError

# The session is opened once the runs that wanted it have taken this long within one period.
_PERIOD_SECONDS, _BUSY_SECONDS = 0.5, 0.2
_IDLE_SECONDS = 300


async def follow_load(registry: Registry, loader: Loader) -> None:
    while True:
        await asyncio.sleep(_PERIOD_SECONDS)
        await adjust(registry, loader)


async def adjust(registry: Registry, loader: Loader) -> None:
    for state in registry:
        for number, servable in list(state.loaded.items()):
            pool = servable.pool
            request, seconds, pool.busy_request, pool.busy_seconds = pool.busy_request, pool.busy_seconds, None, 0
            if time.perf_counter() - pool.last_busy > _IDLE_SECONDS:
                loader.close_single_threaded(pool)
            elif request is not None and seconds > _BUSY_SECONDS and pool.single_threaded is None:
                problem = await _open(loader, servable, request)
                if problem is not None:
                    pool.may_go_single_threaded = False
                    logs.warning("busy runs share their threads", model=state.name, version=number, reason=problem)
                elif pool.single_threaded is not None:
                    logs.info("second session opened", model=state.name, version=number)


async def _open(loader: Loader, servable: Servable, request: Feeds) -> str | None:
    """Returns why the version cannot have the session. Having no room for it now is no such reason."""
    try:
        if (session := await loader.open_single_threaded(servable.pool)) is None:
            return None
        if await asyncio.to_thread(_disagrees, servable, session, request):
            return "the model's answer depends on the number of threads"
    except (ServiceError, SessionError, OSError) as error:
        return str(error)
    if servable.pool.may_go_single_threaded:
        servable.pool.single_threaded = session
    return None


def _disagrees(servable: Servable, session: Session, request: Feeds) -> bool:
    """Whether a real request shows that the graph magnifies the rounding, which the number of threads can change."""
    analysis = servable.analysis
    names = [spec.name for spec in analysis.signature.outputs if spec.is_supported]
    usual, single = (each.run(names, request, Cancellation()) for each in (servable.pool.cpu, session))
    strict = {name: each / 4 for name, each in tolerances(names, analysis.float16_outputs).items()}
    return first_disagreement(names, usual, single, strict) is not None
