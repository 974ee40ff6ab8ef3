"""Times an edited model beside its parent."""

import time

from service.core.tensors import Feeds
from service.graph.edits.trial import Trial
from service.schemas.comparison import Speed

_SECONDS = 0.5
_MOST_ROUNDS = 25
# A session's second run still allocates its memory, so a slow model gets longer for its first rounds.
_FEWEST_ROUNDS = 3
_SECONDS_FOR_THOSE = 3


def time_both(parent: Trial, parent_feeds: Feeds, child: Trial, child_feeds: Feeds) -> Speed:
    """Both have run these inputs before. They take turns, and CPU time is counted, so other load matters little."""
    before: list[float] = []
    after: list[float] = []
    started = time.monotonic()
    for rounds in range(1, _MOST_ROUNDS + 1):
        before.append(_milliseconds(parent, parent_feeds))
        after.append(_milliseconds(child, child_feeds))
        if time.monotonic() - started > (_SECONDS_FOR_THOSE if rounds < _FEWEST_ROUNDS else _SECONDS):
            break
    shapes = {name: list(getattr(value, "shape", ())) for name, value in child_feeds.items()}
    return Speed(before_ms=min(before), after_ms=min(after), shapes=shapes)


def _milliseconds(trial: Trial, feeds: Feeds) -> float:
    started = time.process_time_ns()
    trial.answers([feeds])
    return (time.process_time_ns() - started) / 1e6
