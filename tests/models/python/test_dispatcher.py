import asyncio
import json

import numpy as np
import pytest

from service.core.errors import DeadlinePassed
from tests.models.python.hosting import PORTS, ask, eventually, hosted, refusal

BATCHING = PORTS + "max_batch_size: 4 dynamic_batching {}"
SHAPES = """
    def execute(self, requests):
        failure = pb.InferenceResponse(error=pb.TritonError("negative"))
        shapes = [x_of(request).shape for request in requests]
        return [failure if x_of(request).min() < 0 else report(shapes) for request in requests]
"""
# A request with an id waits until the file of that name exists.
GATED = """
    def answer(self, request):
        while request.request_id() and not os.path.exists(request.request_id()):
            if request.is_cancelled():
                self.cancelled = True
                break
            time.sleep(0.005)
        self.count = getattr(self, "count", 0) + 1
        return report([os.getpid(), self.count, hasattr(self, "cancelled")])
"""


async def reports(model, *inputs):
    return [json.loads(each.item()) for each in await asyncio.gather(*(ask(model, x) for x in inputs))]


@pytest.mark.parametrize("config", [PORTS, PORTS + "max_batch_size: 4", PORTS + "dynamic_batching {}"])
@hosted
async def test_requests_run_alone_unless_the_configuration_asks(hosting, config):
    model = await hosting.start(SHAPES, config)
    assert await reports(model, *[[[1]]] * 3) == [[[1, 1]]] * 3
    assert not model.merges


@hosted
async def test_like_requests_share_an_execute_up_to_max_batch_size_and_fail_apart(hosting):
    model = await hosting.start(SHAPES, BATCHING)
    seen = await reports(model, np.ones((1, 2)), np.ones((1, 3)), np.ones((3, 2)), np.ones((1, 2)))
    assert seen == [[[1, 2], [3, 2]], [[1, 3]], [[1, 2], [3, 2]], [[1, 2]]]
    assert (model.meter.work.batches, model.meter.work.rows, model.meter.queue_rows) == (3, 6, 0)
    error, answer = await asyncio.gather(refusal(ask(model, [[-1]])), ask(model, [[1]]))
    assert (error.message, json.loads(answer.item())) == ("negative", [[1, 1], [1, 1]])
    assert "max_batch_size of 4" in (await refusal(ask(model, np.ones((5, 1))))).message


@hosted
async def test_each_request_of_a_batch_gets_its_own_tensors_however_they_are_stacked(hosting):
    model = await hosting.start("", PORTS + "max_batch_size: 64 dynamic_batching {}", most_bytes=100_000)
    random = np.random.default_rng(0)
    sent = [random.random((rows, 3000)) for rows in (1, 1, 1, 1, 1, 2, 2, 1, 4)]
    sent += [random.integers(0, 999, (rows, 70)).astype(str).astype(object) for rows in (1, 1, 1, 2, 1)]
    too_large = refusal(ask(model, {"x": np.zeros((5, 3000))}))
    error, *answers = await asyncio.gather(too_large, *(ask(model, {"x": x}) for x in sent))
    assert (error.code, model.meter.work.batches) == ("output_too_large", 2)
    for answer, x in zip(answers, sent, strict=True):
        np.testing.assert_array_equal(answer, x, strict=True)


@hosted
async def test_ragged_requests_share_an_execute(hosting):
    model = await hosting.start(SHAPES, BATCHING.replace("dims: [-1]", "dims: [-1] allow_ragged_batch: true", 1))
    assert await reports(model, [[1]], [[1, 2]]) == [[[1, 1], [1, 2]]] * 2


@hosted
async def test_a_batch_waits_for_the_queue_delay_unless_it_is_full(hosting):
    model = await hosting.start(SHAPES, BATCHING, {"max_wait_ms": 50_000})
    first = asyncio.create_task(ask(model, [[1]]))
    await asyncio.sleep(0.05)
    assert await reports(model, np.ones((3, 1))) == [[[1, 1], [3, 1]]]
    await first
    model.change_limits(model.settings.model_copy(update={"max_wait_ms": 20}))
    assert await reports(model, [[1]]) == [[[1, 1]]]


@hosted
async def test_each_instance_is_a_process_that_works_while_another_is_busy(hosting):
    model, gate = await hosting.start(GATED, PORTS + "instance_group { count: 2 }"), hosting.folder / "gate"
    held = asyncio.create_task(ask(model, id=str(gate)))
    (other,) = await reports(model, [1])
    gate.touch()
    assert json.loads((await held).item())[0] != other[0]


@hosted
async def test_the_queue_is_bounded_and_drops_what_nobody_waits_for(hosting):
    model, gate = await hosting.start(GATED, settings={"max_queue_rows": 2}), hosting.folder / "gate"
    held, left = asyncio.create_task(ask(model, id=str(gate))), asyncio.create_task(ask(model))
    late = asyncio.create_task(refusal(ask(model, seconds=0.05)))
    await eventually(lambda: model.meter.queue_requests == 2)
    assert (await refusal(ask(model))).code == "queue_full"
    left.cancel()
    assert isinstance(await late, DeadlinePassed)
    assert model.meter.queue_requests == 0
    gate.touch()
    await held
    assert (await reports(model, [1]))[0][1] == 2


@hosted
async def test_a_model_sees_that_a_request_is_cancelled_and_a_short_timeout_kills_nothing(hosting):
    model = await hosting.start(GATED)
    assert isinstance(await refusal(ask(model, seconds=0.05, id="never")), DeadlinePassed)
    assert (await reports(model, [1]))[0][1:] == [2, True]


# It changes its inputs in place, and has one buffer for all its answers.
PICKY = """
    buffer = np.zeros((4, 1), np.float32)

    def execute(self, requests):
        for place, request in enumerate(requests):
            x = x_of(request)
            x += 1
            if x.min() < 0:
                raise ValueError(f"private {x.item()}")
            self.buffer[place] = x[0]
        return [reply(self.buffer[place : place + 1]) for place in range(len(requests))]
"""


@hosted
async def test_a_raise_fails_only_its_own_request_of_a_batch(hosting):
    model = await hosting.start(PICKY, BATCHING)
    first, error, last = await asyncio.gather(ask(model, [[1]]), refusal(ask(model, [[-8]])), ask(model, [[5]]))
    assert (first.item(), last.item(), model.meter.work.batches) == (2, 6, 1)
    assert "private -7.0" in error.message


@hosted
async def test_turns_of_sequences_do_not_run_twice_and_see_no_others_error(hosting):
    model = await hosting.start(PICKY, PORTS + "max_batch_size: 4 sequence_batching {}")
    turns = [ask(model, [[x]], sequence_id=n + 1, sequence_slot=n, sequence_start=True) for n, x in enumerate((1, -8))]
    for error in await asyncio.gather(*map(refusal, turns)):
        assert "(ValueError)" in error.message
