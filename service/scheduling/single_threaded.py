"""A pool's second CPU session, which has one thread. While it is open, each busy slot keeps to its own core."""

import math
from collections.abc import Hashable

from service.runtime.session import Session

# The first runs of all are compared too, since values such as zeros round alike in any order.
_FIRST_RUNS = 8
_MOST_SHAPES = 4096


class SingleThreaded:
    """The number of threads can change a kernel's order of sums for some shapes, and a graph can magnify that.

    Validation probes that, but at few shapes and perhaps on fewer cores. So the first run of each row shape is also
    compared with the usual session. A difference closes this one for good.
    """

    def __init__(self) -> None:
        self.session: Session | None = None
        # By time.perf_counter: from when it may be opened, and when a run last wanted it.
        self.not_before, self.last_wanted = math.inf, 0.0
        self.wanted_seconds = 0.0
        self._agreed = set[Hashable]()
        self._agreements = 0

    def session_for(self, shape: Hashable) -> Session | None:
        return self.session if shape in self._agreed or len(self._agreed) < _MOST_SHAPES else None

    def must_compare(self, shape: Hashable) -> bool:
        return self._agreements < _FIRST_RUNS or shape not in self._agreed

    def note_agreement(self, shape: Hashable) -> None:
        self._agreed.add(shape)
        self._agreements += 1

    def want(self, now: float) -> None:
        """Asks for the session, however little the version has run."""
        self.wanted_seconds, self.last_wanted = math.inf, now

    def forbid(self) -> None:
        self.session, self.not_before = None, math.inf
