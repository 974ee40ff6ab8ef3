"""The few batch sizes that a mergeable version's runs are rounded up to."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass

from service.tensors import Feeds

# Less than a third of a run is ever filling.
BUCKETS = (1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)


def bucket_for(rows: int) -> int:
    """Past the last bucket, rows stay as they are."""
    return rows if rows > BUCKETS[-1] else BUCKETS[bisect_left(BUCKETS, rows)]


@dataclass(frozen=True)
class IndependentRows:
    """Where the rows lie in a model whose rows were shown not to affect each other."""

    input_axes: Mapping[str, int]
    # An output that is not named has them first.
    output_axes: Mapping[str, int]
    # The inputs with which that was shown. It says nothing of a request that gives an optional one too.
    proven_inputs: frozenset[str]

    def count(self, feeds: Feeds) -> int | None:
        """None if rows may not be added to these inputs."""
        if feeds.keys() != self.proven_inputs or any(feeds[name].ndim <= at for name, at in self.input_axes.items()):
            return None
        sizes = {feeds[name].shape[axis] for name, axis in self.input_axes.items()}
        return sizes.pop() if len(sizes) == 1 else None
