"""Requests that arrive together, through real Python processes and onnxruntime, beside numpy and bare onnxruntime."""

import asyncio
import json
import time

import numpy as np
import pytest

from service.core.counters import VersionMeter
from service.core.errors import CallerGone, ServiceError
from service.core.request_context import RequestContext, current_request
from service.core.settings import Settings
from service.models.calls import ModelCalls
from service.scheduling.timeline import Timeline, current_timeline
from tests.models.ensemble.models import Models, configured
from tests.models.python.hosting import hosted
from tests.support.ensembles import chain, ensemble, port, ports, step
from tests.support.models import bare_session
from tests.support.triton import BATCHED, layer

ROWS = 16
# The same for all, since only requests with close deadlines are stacked.
DEADLINE = time.perf_counter() + 86_400
FOUR = ports(dims=[4], rows=ROWS)
AROUND_LAYER = f"\nmax_batch_size: {ROWS}\n" + port("input", "x", [4]) + port("output", "y", [3])
# Each call of `execute` appends the ids of its requests to a file.
RECORDING = """
def execute(self, requests):
    with open({file!r}, "a") as file:
        print(json.dumps([request.request_id() for request in requests]), file=file)
    return [self.answer(request, x_of(request)) for request in requests]

def answer(self, request, x):
    return {answer}
"""


class Pipeline(Models):
    def __init__(self, hosting):
        super().__init__(hosting.folder)
        self._hosting = hosting

    async def python(self, name, answer, config=FOUR, batching="dynamic_batching {}"):
        methods = RECORDING.format(file=str(self._folder / f"{name}.calls"), answer=answer)
        code, _ = self._hosting.write(methods, config + batching)
        triton_config = configured(f'backend: "python"{config}{batching}')
        servable = await self._hosting.host().start(code, triton_config, Settings(), VersionMeter())
        return self._put(name, 1, triton_config, servable)

    def executed(self, name):
        return [json.loads(line) for line in (self._folder / f"{name}.calls").read_text().splitlines()]


async def ask(whole, x, number, is_gone=bool, outputs=("y",), **context):
    current_request.set(RequestContext(id=str(number), **context))
    answer = await whole.predict({"x": x}, outputs, DEADLINE, is_gone)
    return answer.outputs[0] if len(outputs) == 1 else answer.outputs


async def together(whole, requests, **options):
    asking = (ask(whole, x, number, **options) for number, x in enumerate(requests))
    return await asyncio.gather(*asking, return_exceptions=True)


def numbered(count, rows=1):
    return [np.arange(4 * rows, dtype=np.float32).reshape(rows, 4) + number for number in range(count)]


def once_each(calls, count):
    return sorted(int(number) for call in calls for number in call) == list(range(count))


@pytest.fixture
def single_calls(monkeypatch):
    """The models that got a request of its own, and not one of a stack."""
    names, call = [], ModelCalls.call

    def recorded(self, callee, *arguments):
        names.append(callee.ref.name)
        return call(self, callee, *arguments)

    monkeypatch.setattr(ModelCalls, "call", recorded)
    return names


@pytest.mark.parametrize("rows", [1, 3])
@hosted
async def test_each_gets_its_own_answer_and_python_sees_separate_requests(hosting, single_calls, rows):
    models = Pipeline(hosting)
    # On a joined batch, this would subtract another request's numbers.
    first = await models.python("centre", "reply(x - x.mean() + int(request.request_id()))")
    await models.python("double", "reply(2 * x)")
    whole = models.ensemble("e", chain("centre", "double", own_ports=FOUR))
    requests = numbered(20, rows)
    for number, (x, y) in enumerate(zip(requests, await together(whole, requests), strict=True)):
        np.testing.assert_array_equal(y, 2 * (x - x.mean() + number), strict=True)
    assert not single_calls
    assert once_each(calls := models.executed("centre"), 20)
    assert max(map(len, calls)) == ROWS // rows
    assert (first.meter.statuses, first.meter.work.requests, first.meter.work.rows) == ({200: 20}, 20, 20 * rows)
    assert (whole.meter.work.requests, sum(first.meter.queue_seconds.counts)) == (20, 20)


@pytest.mark.parametrize("is_quick", [True, False])
@hosted
async def test_an_onnx_step_takes_the_stack_only_as_an_inline_batch(hosting, single_calls, is_quick):
    models = Pipeline(hosting)
    await models.python("double", "reply(2 * x)")
    middle = models.onnx("layer", layer(1), BATCHED.replace("max_batch_size: 8", f"max_batch_size: {ROWS}"))
    middle._runner.short_runs = Fixed(2**20 if is_quick else 0)
    whole = models.ensemble("e", chain("double", "layer", own_ports=AROUND_LAYER))
    requests = numbered(8)
    for x, y in zip(requests, await together(whole, requests), strict=True):
        np.testing.assert_allclose(y, bare_session(layer(1)).run(["y"], {"x": 2 * x})[0], rtol=1e-5, strict=True)
    assert single_calls == ([] if is_quick else ["layer"] * 8)
    assert once_each(models.executed("double"), 8)
    assert (middle.meter.statuses, middle.meter.work.rows) == ({200: 8}, 8)


class Fixed:
    """Stands in for the measured size up to which runs are short."""

    def __init__(self, most_size):
        self.most_size = most_size

    def observe(self, *_):
        pass


@pytest.mark.parametrize(
    "odd_answer",
    [
        "pb.InferenceResponse(error=pb.TritonError('odd'))",
        "reply(x[:, :3])",
        "reply(x.astype(np.float64))",
        "reply(x[0])",
        "pb.InferenceResponse([])",
    ],
)
@hosted
async def test_one_odd_answer_fails_only_its_request_and_no_step_runs_twice(hosting, odd_answer):
    models = Pipeline(hosting)
    await models.python("double", "reply(2 * x)")
    await models.python("odd", f"{odd_answer} if request.request_id() == '2' else reply(x + 1)")
    await models.python("negate", "reply(-x)")
    whole = models.ensemble("e", chain("double", "odd", "negate", own_ports=FOUR))
    requests = numbered(5)
    answers = await together(whole, requests)
    assert isinstance(answers[2], ServiceError)
    assert "in step" in answers[2].message
    for number in (0, 1, 3, 4):
        np.testing.assert_array_equal(answers[number], -(2 * requests[number] + 1), strict=True)
    assert once_each(models.executed("double"), 5)
    assert once_each(models.executed("odd"), 5)


@hosted
async def test_a_raise_fails_only_its_request(hosting):
    models = Pipeline(hosting)
    await models.python("picky", "reply(x + 1 / (int(request.request_id()) - 1))")
    answers = await together(models.ensemble("e", chain("picky", own_ports=FOUR)), requests := numbered(3))
    assert "ZeroDivisionError" in answers[1].message
    np.testing.assert_array_equal([answers[0], answers[2]], [requests[0] - 1, requests[2] + 1])


@hosted
async def test_answers_with_other_rows_than_their_requests_are_not_cut_apart(hosting):
    models = Pipeline(hosting)
    await models.python("repeat", "reply(np.concatenate([x, -x]))")
    await models.python("double", "reply(2 * x)")
    whole = models.ensemble("e", chain("repeat", "double", own_ports=FOUR))
    for x, y in zip(requests := numbered(4), await together(whole, requests), strict=True):
        np.testing.assert_array_equal(y, np.concatenate([2 * x, -2 * x]))


@hosted
async def test_a_step_without_dynamic_batching_gets_one_request_at_a_time_beside_one_with_it(hosting):
    models = Pipeline(hosting)
    await models.python("merged", "reply(2 * x)")
    await models.python("single", "reply(-x)", batching="")
    steps = step("merged", "x=x", "y=left"), step("single", "x=x", "y=right")
    whole = models.ensemble("e", ensemble(ports("x", "left right", [4], ROWS), *steps))
    for x, found in zip(
        requests := numbered(4), await together(whole, requests, outputs=("left", "right")), strict=True
    ):
        np.testing.assert_array_equal(found, [2 * x, -x])
    assert models.executed("merged") == [["0", "1", "2", "3"]]
    assert models.executed("single") == [["0"], ["1"], ["2"], ["3"]]


@hosted
async def test_requests_with_a_priority_go_alone(hosting, single_calls):
    models = Pipeline(hosting)
    await models.python("double", "reply(2 * x)")
    await together(models.ensemble("e", chain("double", own_ports=FOUR)), numbered(3), priority=1)
    assert single_calls == ["double"] * 3


@hosted
async def test_a_caller_that_leaves_takes_no_other_with_it(hosting):
    models = Pipeline(hosting)
    await models.python("slow", "time.sleep(0.02) or reply(2 * x)")
    whole, requests = models.ensemble("e", chain("slow", own_ports=FOUR)), numbered(3)
    tasks = [asyncio.create_task(ask(whole, x, number)) for number, x in enumerate(requests)]
    await asyncio.sleep(0.01)
    tasks[0].cancel()
    np.testing.assert_array_equal(await asyncio.gather(*tasks[1:]), [2 * x for x in requests[1:]])
    assert all(isinstance(each, CallerGone) for each in await together(whole, requests, is_gone=lambda: True))
    assert len(models.executed("slow")) == 1


@hosted
async def test_each_timeline_has_the_runs_of_the_steps(hosting):
    models = Pipeline(hosting)
    await models.python("double", "reply(2 * x)")
    whole = models.ensemble("e", chain("double", "double", own_ports=FOUR))

    async def timed(x):
        current_timeline.set(timeline := Timeline())
        await ask(whole, x, 0)
        return [(run.requests, run.rows) for run in timeline.runs]

    assert await asyncio.gather(*map(timed, numbered(3, rows=2))) == [[(3, 6), (3, 6)]] * 3
