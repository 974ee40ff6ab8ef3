"""Whether a version's queue takes another request."""

import time

from service.core.errors import Unavailable
from service.core.settings import Settings
from service.scheduling.cost import Backlog
from service.scheduling.queue import Queue, queue_full


def require_room(queue: Queue, backlog: Backlog, settings: Settings, max_wait_s: float, rank: int) -> None:
    """Raises Unavailable if the queue would refuse every request of this rank."""
    # If the wait outlasted the callers' timeouts, the slots would compute answers that nobody reads.
    limit = min(max_wait_s, settings.timeout_ms / 2000)
    with queue.lock:
        if queue.load >= settings.max_queue_rows and not any(queue.less_urgent_than(rank)):
            raise queue_full()
        pieces, waited = queue.ahead_of(rank, time.perf_counter())
    if backlog.exceeds(limit, pieces, waited):
        raise Unavailable(
            "queue_full",
            f"the model's queue holds over {limit:g} s of work; try again shortly, "
            "or raise max_queue_wait_s and the model's timeout_ms",
        )
