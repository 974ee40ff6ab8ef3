"""How a request of many texts shares its model with others."""

import asyncio
import json
import time

import numpy as np
import pytest

from service.codecs.texts import objects
from service.core.errors import CallerGone, Unavailable
from service.core.settings import Settings
from service.models.tasks.kinds import task_of
from service.models.tasks.loaded import load_task
from service.models.tasks.planning import plan_task
from service.models.tasks.pooling import pool
from service.scheduling.timeline import Timeline, current_timeline
from service.schemas.model_folder import ModelFolder
from tests.graph.analysis.validating import validate
from tests.scheduling.merged import Merged
from tests.support import text

MANY = ["the cat sat on a mat"] * 2000


def folder_of(folder, documents):
    files = {path: folder / f"{index}.json" for index, path in enumerate(documents)}
    for path, file in files.items():
        file.write_text(json.dumps(documents[path]))
    return ModelFolder(files)


def embedder(folder):
    servable, assets = Merged(folder, text.model()).servable, folder_of(folder, text.sentence_files("Normalize"))
    servable.task = load_task(plan_task(assets, servable.analysis, servable.settings), assets.files["tokenizer.json"])

    def embed(texts, is_gone=bool, seconds=60):
        feeds = {"text": objects(texts)}
        return task_of(servable, ["embed"]).predict(feeds, ("embedding",), time.perf_counter() + seconds, is_gone)

    return embed, servable


def test_a_large_request_queues_little_at_a_time_and_shares_runs(tmp_path):
    async def scenario():
        embed, servable = embedder(tmp_path)
        meter = servable.meter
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
        embed, servable = embedder(tmp_path)
        meter = servable.meter
        with pytest.raises(CallerGone):
            await embed(MANY, lambda: meter.work.batches > 0)
        await embed(["a"])
        assert (meter.queue_rows, meter.work.batches < 8) == (0, True)

    asyncio.run(scenario())


def test_large_requests_take_turns_and_are_refused_before_their_deadline(tmp_path):
    async def scenario():
        embed, servable = embedder(tmp_path)
        predict, gate, started = servable.predict, asyncio.Event(), set()

        async def gated(feeds, outputs, deadline, is_gone):
            started.add(deadline)
            # Only the large requests have texts of this length.
            if feeds["input_ids"].size == 8:
                await gate.wait()
            return await predict(feeds, outputs, deadline, is_gone)

        servable.predict = gated
        large = [asyncio.create_task(embed(MANY[:600])) for _ in range(3)]
        async with asyncio.timeout(30):
            while len(started) < 2:
                await asyncio.sleep(0.01)
            current_timeline.set(timeline := Timeline())
            with pytest.raises(Unavailable, match="other large requests"):
                await embed(MANY[:600], seconds=1)
            assert [phase for _, phase in timeline.marks] == ["queue", "parse"]
            assert len(started) == 2
            await embed(["a", "cat"])
        gate.set()
        assert [len(each.outputs[0]) for each in await asyncio.gather(*large)] == [600] * 3

    asyncio.run(scenario())


def test_a_default_of_the_server_only_fills_in_where_the_files_are_silent(tmp_path):
    analysis, _ = validate(tmp_path, text.model())
    values = {"pooling": "mean", "normalize": True}
    defaults, stated = Settings.model_construct(set(), **values), Settings(**values)
    for files, settings, expected in [
        (text.plain_files(), defaults, (("mean",), True)),
        (text.sentence_files(pooling_mode="cls"), defaults, (("cls",), False)),
        (text.sentence_files(pooling_mode="cls"), stated, (("mean",), True)),
    ]:
        plan = plan_task(folder_of(tmp_path, files), analysis, settings)
        assert (plan.pooling, plan.normalize) == expected


@pytest.mark.parametrize(
    ("mode", "skipped", "expected"),
    [("weightedmean", 0, 17 / 6), ("weightedmean", 1, 16 / 5), ("mean_sqrt_len_tokens", 0, 7 / 3**0.5), ("cls", 1, 2)],
)
def test_the_rarer_pooling_modes(mode, skipped, expected):
    assert pool(np.array([[1.0], [2.0], [4.0]]), (mode,), skipped) == pytest.approx([expected])
