"""How a request of many texts shares its model with others."""

import asyncio
import json
import time

import numpy as np
import pytest

from service.codecs.texts import objects
from service.core.errors import CallerGone
from service.models.tasks.kinds import task_of
from service.models.tasks.loaded import load_task
from service.models.tasks.planning import plan_task
from service.models.tasks.pooling import pool
from service.schemas.model_folder import ModelFolder
from tests.scheduling.merged import Merged
from tests.support import text

MANY = ["the cat sat on a mat"] * 2000


def embedder(folder):
    servable, files = Merged(folder, text.model()).servable, {}
    for index, (path, document) in enumerate(text.sentence_files("Normalize").items()):
        files[path] = folder / f"{index}.json"
        files[path].write_text(json.dumps(document))
    plan = plan_task(ModelFolder(files), servable.analysis, servable.settings)
    servable.task = load_task(plan, files["tokenizer.json"])

    def embed(texts, is_gone=bool):
        feeds = {"text": objects(texts)}
        return task_of(servable, ["embed"]).predict(feeds, ("embedding",), time.perf_counter() + 60, is_gone)

    return embed, servable.meter


def test_a_large_request_queues_little_at_a_time_and_shares_runs(tmp_path):
    async def scenario():
        embed, meter = embedder(tmp_path)
        large, queued = asyncio.create_task(embed(MANY)), []
        while not large.done():
            queued.append(meter.queue_rows)
            await asyncio.sleep(0)
        await large
        assert 0 < max(queued) <= 64
        assert meter.work.batches < len(MANY) / 8

    asyncio.run(scenario())


def test_the_work_stops_when_the_caller_leaves(tmp_path):
    async def scenario():
        embed, meter = embedder(tmp_path)
        with pytest.raises(CallerGone):
            await embed(MANY, lambda: meter.work.batches > 0)
        await embed(["a"])
        assert (meter.queue_rows, meter.work.batches < 8) == (0, True)

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("mode", "skipped", "expected"),
    [("weightedmean", 0, 17 / 6), ("weightedmean", 1, 16 / 5), ("mean_sqrt_len_tokens", 0, 7 / 3**0.5), ("cls", 1, 2)],
)
def test_the_rarer_pooling_modes(mode, skipped, expected):
    assert pool(np.array([[1.0], [2.0], [4.0]]), (mode,), skipped) == pytest.approx([expected])
