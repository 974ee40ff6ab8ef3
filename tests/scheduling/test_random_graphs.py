"""Whatever is called mergeable or paddable answers as if alone. `make fuzz-merging` tries more graphs."""

import os
from collections import Counter

import numpy as np
import onnx
import pytest

from service.core.errors import Invalid
from tests.scheduling.merged import Merged
from tests.scheduling.random_graphs import random_graph

pytestmark = pytest.mark.anyio

FIRST_SEED = int(os.environ.get("FUZZ_SEED", "0"))
GRAPHS = int(os.environ.get("FUZZ_GRAPHS", "80"))
# Short enough for a rank to change, and on both sides of the graphs' thresholds.
LENGTHS = (1, 2, 3, 7, 12, 14, 21, 64, 65, 130, 300)


@pytest.fixture
def anyio_backend():
    return "asyncio"


def request(random, length, channels):
    rows = random.choice((1, 1, 2))
    x = random.uniform(-1, 1, (rows, length, channels)) * random.choice((0, 1, 1, 1, 1, 1, 30, 1e6))
    mask = random.random((rows, length)) < random.choice((0.7, 1, 1))
    # Padded on the left, and at the shortest lengths all off.
    mask[:, : random.choice((0, 0, 0, 0, 2))] = False
    return {"x": (abs(x) if random.random() < 0.5 else x).astype(np.float32), "mask": mask.astype(np.float32)}


async def check(folder, seed):
    """What the graph was found to be."""
    model, channels = random_graph(seed)
    try:
        merged = Merged(folder, model)
    except Invalid:
        return "invalid"
    analysis, random = merged.analysis, np.random.default_rng(seed)
    if not analysis.mergeable:
        return "unmergeable"
    lengths = [length + more for length in LENGTHS for more in (0, 0, 0, 0, length // 16, length // 12)]
    # The first round has its shapes proven for the second.
    for _ in range(2):
        requests = [request(random, length, channels) for length in lengths]
        runs = await merged.runs_for(requests)
    if runs >= len(requests):
        return "never merged"
    return "paddable" if analysis.padding else "by shape" if analysis.equal_sizes is None else "at all lengths"


async def test_merged_and_padded_requests_answer_as_if_alone(tmp_path):
    found = Counter()
    for seed in range(FIRST_SEED, FIRST_SEED + GRAPHS):
        try:
            found[await check(tmp_path, seed)] += 1
        except Exception as error:
            error.add_note(f"FUZZ_SEED={seed} FUZZ_GRAPHS=1\n{onnx.printer.to_text(random_graph(seed)[0])}")
            raise
    print(dict(found))
    assert min(found[kind] for kind in ("unmergeable", "by shape", "at all lengths", "paddable")) >= GRAPHS // 20
