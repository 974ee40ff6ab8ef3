"""A bounded sample of each model's real requests, in this worker's memory."""

from collections.abc import Sequence

from service.core.tensors import Feeds
from service.models.servable import Servable
from service.models.tasks.task import Task


class KeptRequests:
    """Used on the event loop only."""

    def __init__(self) -> None:
        self._offered = 0

    def offer(
        self, model: str, target: Servable | Task, feeds: Feeds, sizes: Sequence[int] = (), disagreed: bool = False
    ) -> None:
        """Offers a request that `target` has answered, or stacked requests of these row counts."""
        self._offered += 1
