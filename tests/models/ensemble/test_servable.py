"""An ensemble's answers, beside bare onnxruntime and numpy."""

import asyncio
import gc
import time
import weakref

import numpy as np
import pytest

from service.core.errors import CallerGone, DeadlinePassed, Invalid, Unavailable
from service.core.request_context import RequestContext, current_request
from tests.models.ensemble.models import on_a_loop
from tests.support.ensembles import chain, ensemble, port, ports, step
from tests.support.models import adding, bare_session, onnx_text
from tests.support.triton import BATCHED, ROWS, layer

X = np.array([1, 2], np.float32)
AROUND_LAYER = "\nmax_batch_size: 8\n" + port("input", "x", [4]) + port("output", "y", [3])
FORK = ensemble(ports("x", "left right"), step("a", "x=x", "y=left"), step("b", "x=x", "y=right"))


def same(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5, strict=True)


def plus(amount):
    return lambda x: {"y": x + amount}


def reshaped(dims, shape):
    more = f"reshape {{ shape: {shape} }}"
    return "\n" + port("input", "x", dims, more=more) + port("output", "y", dims, more=more)


class Gate:
    """A step that answers once it is opened."""

    def __init__(self):
        self.entered, self.opened, self.cancelled = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def __call__(self, x):
        self.entered.set()
        try:
            await self.opened.wait()
        except asyncio.CancelledError:
            self.cancelled.set()
            raise
        return {"y": x}


@on_a_loop
async def test_callers_share_the_runs_of_a_step_and_count_in_its_metrics(models):
    models.function("double", lambda x: {"y": 2 * x}, ports(dims=[4], rows=8))
    middle = models.onnx("layer", layer(1), BATCHED)
    whole = models.ensemble("e", chain("double", "layer", own_ports=AROUND_LAYER))
    requests = [ROWS[:2] + index for index in range(16)]
    answers = await asyncio.gather(*(models.infer("e", x=x) for x in requests))
    for x, answer in zip(requests, answers, strict=True):
        same(answer["y"], bare_session(layer(1)).run(["y"], {"x": 2 * x})[0])
    assert middle.meter.statuses == {200: 16}
    assert (middle.meter.work.rows, whole.meter.work.rows, whole.meter.work.batches) == (32, 32, 16)
    assert middle.meter.work.batches < 4


@on_a_loop
async def test_a_tensor_feeds_several_steps_and_a_model_serves_in_several(models):
    models.onnx("add", adding(1))
    models.function("times", lambda x, z: {"y": x * z}, ports("x z"))
    steps = step("times", "x=t z=u", "y=y"), step("add", "x=t", "y=u"), step("add", "x=x", "y=t")
    models.ensemble("e", ensemble(ports("x", "y t"), *steps))
    answer = await models.infer("e", x=X)
    same(answer["y"], (X + 1) * (X + 2))
    same(answer["t"], X + 1)


@on_a_loop
async def test_a_step_starts_as_soon_as_its_own_inputs_are_there(models):
    models.function("a", slow := Gate())
    models.function("b", plus(1))
    models.function("c", last := Gate())
    steps = step("a", "x=x", "y=left"), step("b", "x=x", "y=t"), step("c", "x=t", "y=right")
    models.ensemble("e", ensemble(ports("x", "left right"), *steps))
    request = asyncio.create_task(models.infer("e", x=X))
    await asyncio.wait_for(asyncio.gather(slow.entered.wait(), last.entered.wait()), 5)
    slow.opened.set()
    last.opened.set()
    same((await request)["right"], X + 1)


@on_a_loop
async def test_only_the_steps_that_the_outputs_need_are_run(models):
    left, right = models.function("a", plus(1)), models.function("b", plus(2))
    models.ensemble("e", FORK)
    assert list(await models.infer("e", ["right"], x=X)) == ["right"]
    assert (len(left.requests), len(right.requests)) == (0, 1)


@on_a_loop
async def test_a_step_that_fails_is_named_and_cancels_the_others(models):
    async def fail(x):
        await gate.entered.wait()
        raise Invalid("run_failed", "it is odd; send another")

    slow, failing = models.function("a", gate := Gate()), models.function("b", fail)
    models.ensemble("e", FORK)
    with pytest.raises(Invalid, match=r"^in step 2 \('b'\) of 'e': it is odd") as failure:
        await models.infer("e", x=X)
    await asyncio.wait_for(gate.cancelled.wait(), 5)
    assert (failure.value.code, failing.meter.statuses, slow.meter.statuses) == ("run_failed", {422: 1}, {499: 1})


@on_a_loop
async def test_a_cancelled_request_cancels_all_its_steps(models):
    for name, gate in (gates := {"a": Gate(), "b": Gate()}).items():
        models.function(name, gate)
    models.ensemble("e", FORK)
    request = asyncio.create_task(models.infer("e", x=X))
    await gates["b"].entered.wait()
    request.cancel()
    await asyncio.wait_for(asyncio.gather(*(gate.cancelled.wait() for gate in gates.values())), 5)
    assert request.cancelled()


@on_a_loop
async def test_later_steps_have_the_same_deadline_and_caller(models):
    async def slow(x):
        await asyncio.sleep(0.02)
        return {"y": x}

    first, last = models.function("a", slow), models.onnx("add", adding(1))
    models.ensemble("e", chain("a", "add"))
    with pytest.raises(DeadlinePassed, match="in step 2"):
        await models.infer("e", seconds=0.01, x=X)
    with pytest.raises(CallerGone):
        await models.infer("e", is_gone=lambda: len(first.requests) > 1, x=X)
    assert (last.meter.statuses, last.meter.work.batches) == ({504: 1, 499: 1}, 0)


@on_a_loop
async def test_a_full_queue_refuses_only_the_requests_that_need_it_and_before_any_work(models):
    first, full = models.function("a", plus(1)), models.function("b", plus(1))
    full.refusal = Unavailable("queue_full", "the queue is full; wait")
    line, fork = models.ensemble("line", chain("a", "b")), models.ensemble("fork", FORK)
    with pytest.raises(Unavailable, match="in step 2"):
        line.require_room()
    with pytest.raises(Unavailable, match="in step 2") as refused:
        await models.infer("line", x=X)
    assert (refused.value.code, first.requests) == ("queue_full", [])
    fork.require_room()
    same((await models.infer("fork", ["left"], x=X))["left"], X + 1)


@pytest.mark.parametrize("last", ["b", "inner"])
@on_a_loop
async def test_a_request_ends_on_the_versions_that_it_began_with(models, last):
    models.function("a", gate := Gate())
    old = weakref.ref(models.function("b", plus(1)))
    models.ensemble("inner", chain("b"))
    models.ensemble("e", chain("a", last))
    request = asyncio.create_task(models.infer("e", x=X))
    await gate.entered.wait()
    models.function("b", plus(2))
    gate.opened.set()
    same((await request)["y"], X + 1)
    gc.collect()
    assert old() is None
    same((await models.infer("e", x=X))["y"], X + 2)


@on_a_loop
async def test_a_version_is_named_by_its_number_and_loaded_on_use(models):
    first = models.stored["a", 1] = models.function("a", plus(1))
    latest = models.function("a", plus(10), version=2)
    whole = models.ensemble("e", ensemble(ports(), step("a", "x=x", "y=t", 1), step("a", "x=t", "y=y")))
    models.registry.unload("a", 1)
    assert whole.depends_on == (("a", 1), ("a", "live"))
    before = time.perf_counter()
    same((await models.infer("e", x=X))["y"], X + 11)
    assert min(first.last_used, first.last_pinned, latest.last_used) > before > latest.last_pinned


@on_a_loop
async def test_it_is_not_ready_while_a_step_is_missing_or_does_not_fit(models):
    models.ensemble("inner", chain("a"))
    whole = models.ensemble("e", chain("inner"))
    with pytest.raises(Unavailable, match="the step 'a' of 'e' is not ready"):
        await models.infer("e", x=X)
    models.function("a", plus(1), ports(data_type="INT64"))
    with pytest.raises(Unavailable, match="'inner' no longer fits its steps: the tensor 'x' is FP32"):
        await models.infer("e", x=X)
    models.function("a", plus(1))
    same((await models.infer("e", x=X))["y"], X + 1)
    models.ensemble("inner", chain("e"))
    with pytest.raises(Unavailable, match="form a cycle"):
        await models.infer("e", x=X)
    whole.require_room()


@pytest.mark.parametrize(
    ("outer", "inner", "sent", "seen"),
    [
        (ports(dims=[2]), ports(dims=[2], rows=4), (2,), (1, 2)),
        (ports(dims=[-1, 2]), ports(dims=[2], rows=4), (3, 2), (3, 2)),
        (ports(dims=[2], rows=4), ports(dims=[2]), (1, 2), (2,)),
        (ports(dims=[2], rows=4), ports(dims=[-1, 2]), (1, 2), (1, 2)),
        (
            "\n"
            + "".join(port(*each, [2, 3], more="reshape { shape: 6 }") for each in (("input", "x"), ("output", "y"))),
            "\n"
            + "".join(port(*each, [6], more="reshape { shape: [3, 2] }") for each in (("input", "x"), ("output", "y"))),
            (2, 3),
            (3, 2),
        ),
    ],
    ids=["axis added", "axis given", "axis dropped", "axis kept", "reshape"],
)
@on_a_loop
async def test_shapes_pass_between_models_as_in_triton(models, outer, inner, sent, seen):
    model = models.function("a", plus(1), inner)
    models.ensemble("e", chain("a", own_ports=outer))
    x = np.arange(np.prod(sent), dtype=np.float32).reshape(sent)
    same((await models.infer("e", x=x))["y"], x + 1)
    assert model.requests[0]["x"].shape == seen


@on_a_loop
async def test_a_tensor_that_is_absent_is_absent_from_the_next_step(models):
    optional = ports() + port("input", "z", more="optional: true")
    models.function("a", lambda x, z=None: {"y": z}, optional)
    models.function("b", lambda x, z=100: {"y": x + z}, optional)
    models.function("c", plus(1))
    first = step("a", "x=x z=z", "y=t")
    models.ensemble("e", ensemble(optional, first, step("b", "x=x z=t", "y=y")))
    models.ensemble("strict", ensemble(optional, first, step("c", "x=t", "y=y")))
    same((await models.infer("e", x=X, z=X))["y"], 2 * X)
    same((await models.infer("e", x=X))["y"], X + 100)
    with pytest.raises(Invalid, match=r"in step 2 .* lacks required inputs"):
        await models.infer("strict", x=X)


@pytest.mark.parametrize(
    ("given", "said"), [(X.astype(np.float64), "given as FP64; make it FP32"), (X[None], r"has the shape \[1, 2\]")]
)
@on_a_loop
async def test_what_a_step_gives_is_checked_by_the_next(models, given, said):
    models.function("a", lambda x: {"y": given})
    models.onnx("add", adding(1))
    models.ensemble("e", chain("a", "add"))
    with pytest.raises(Invalid, match=f"in step 2 .*{said}"):
        await models.infer("e", x=X)


@on_a_loop
async def test_only_text_goes_to_an_onnx_string(models):
    model = onnx_text("g (string[N] x) => (string[N] y) { y = StringConcat (x, x) }")
    strings = ports(data_type="STRING")
    models.function("a", lambda x: {"y": x}, strings)
    models.onnx("twice", model, strings)
    models.ensemble("e", chain("a", "twice", own_ports=strings))
    text = np.array(["é", ""], object)
    assert (await models.infer("e", x=text))["y"].tolist() == bare_session(model).run(None, {"x": text})[0].tolist()
    with pytest.raises(Invalid, match=r"in step 2 .* not UTF-8"):
        await models.infer("e", x=np.array(["a", b"\xff"], object))


@on_a_loop
async def test_labels_come_from_the_step_that_writes_an_output(models):
    models.function("a", plus(1), labels={"y": ["cat", "dog"]})
    models.ensemble("b", chain("a"))
    whole = models.ensemble("e", FORK, labels={"left": ["own"]})
    answer = await whole.predict({"x": X}, ("left", "right"), time.perf_counter() + 60, bool)
    assert (answer.labels("left"), answer.labels("right")) == (["own"], ["cat", "dog"])


@on_a_loop
async def test_steps_get_the_context_of_the_request(models):
    for name in "ab":
        models.function(name, lambda x: {"y": x + current_request.get().priority})
    models.ensemble("e", FORK)
    current_request.set(RequestContext(priority=3))
    same((await models.infer("e", x=X))["right"], X + 3)


@on_a_loop
async def test_models_that_call_each_other_without_end_are_stopped(models):
    model = models.function("a", lambda x: models.infer("a", x=x))
    with pytest.raises(Invalid, match="over 8 deep"):
        await models.infer("a", x=X)
    assert len(model.requests) == 8
