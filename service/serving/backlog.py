"""How long a version's queue will take, judged by its recent runs."""

# A shorter queue never counts as too long, so that a few large requests do not shut the others out.
_FEW_TURNS = 32
# The weight that earlier runs keep beside each new one.
_MEMORY = 0.9


class Backlog:
    def __init__(self) -> None:
        self._seconds = 0.0
        self._pieces = 0.0

    def observe(self, pieces: int, seconds: float, lanes: int) -> None:
        """`lanes` were busy, this run's among them."""
        self._seconds = self._seconds * _MEMORY + seconds / lanes
        self._pieces = self._pieces * _MEMORY + pieces

    def exceeds(self, limit: float, turns: int, waited: float) -> bool:
        """`waited` is the age of the queue's head. A burst gets time to show its pace in full batches."""
        return turns > _FEW_TURNS and waited > limit / 10 and turns * self._seconds > limit * self._pieces
