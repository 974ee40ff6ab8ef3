"""Whatever is called mergeable with If, Loop and Scan answers as if alone. `make fuzz-merging` tries more graphs."""

import os
from collections import Counter

import numpy as np
import onnx
import pytest

from tests.scheduling.merged import Merged
from tests.scheduling.random_bodies import RARE, random_bodies

pytestmark = pytest.mark.anyio

FIRST_SEED = int(os.environ.get("FUZZ_SEED", "0"))
# Each graph takes several proofs, so there are a quarter as many as of those without bodies.
GRAPHS = int(os.environ.get("FUZZ_GRAPHS", "80")) // 4
# On both sides of the graphs' thresholds.
LENGTHS = (1, 2, 9, 10)


@pytest.fixture
def anyio_backend():
    return "asyncio"


def request(random, length, k):
    x = random.uniform(-1, 1, (random.choice((1, 1, 2)), length, 2))
    x[:, 0][random.random((len(x), 2)) < 0.2] = RARE
    return {"x": x.astype(np.float32), "k": np.array(k)}


async def check(folder, seed):
    """What the graph was found to be."""
    merged, random = Merged(folder, random_bodies(seed)), np.random.default_rng(seed)
    if not merged.analysis.mergeable:
        return "unmergeable"
    # The first round has its shapes proven for the second.
    for _ in range(2):
        requests = [request(random, length, k) for length in LENGTHS for k in (0, 3, RARE) for _ in range(5)]
        runs = await merged.runs_for(requests)
    if runs >= len(requests):
        return "never merged"
    return "by shape" if merged.analysis.equal_sizes is None else "at all lengths"


async def test_merged_requests_answer_as_if_alone(tmp_path):
    found = Counter()
    for seed in range(FIRST_SEED, FIRST_SEED + GRAPHS):
        try:
            found[await check(tmp_path, seed)] += 1
        except Exception as error:
            error.add_note(f"FUZZ_SEED={seed} FUZZ_GRAPHS=4\n{onnx.printer.to_text(random_bodies(seed))}")
            raise
    print(dict(found))
    assert min(found[kind] for kind in ("unmergeable", "by shape", "at all lengths")) >= GRAPHS // 20
