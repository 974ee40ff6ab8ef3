"""Times an edited model beside its parent."""

import statistics
import time

from service.core.tensors import Feeds
from service.graph.edits.trial import Trial
from service.schemas.comparison import Speed

_SECONDS = 0.5
_MOST_ROUNDS = 25


def time_both(parent: Trial, parent_feeds: Feeds, child: Trial, child_feeds: Feeds) -> Speed:
    """Both have run these inputs before. They take turns, and CPU time is counted, so other load matters little."""
    before: list[float] = []
    after: list[float] = []
    deadline = time.monotonic() + _SECONDS
    while not before or (len(before) < _MOST_ROUNDS and time.monotonic() < deadline):
        before.append(_milliseconds(parent, parent_feeds))
        after.append(_milliseconds(child, child_feeds))
    shapes = {name: list(getattr(value, "shape", ())) for name, value in child_feeds.items()}
    return Speed(before_ms=statistics.median(before), after_ms=statistics.median(after), shapes=shapes)


def _milliseconds(trial: Trial, feeds: Feeds) -> float:
    started = time.process_time_ns()
    trial.answers([feeds])
    return (time.process_time_ns() - started) / 1e6
