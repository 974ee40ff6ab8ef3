"""Which requests are padded into one run, on a real session."""

import asyncio
import time

import numpy as np
import pytest

from service.core.counters import VersionMeter
from service.core.errors import Invalid
from service.core.settings import Settings
from service.models.onnx import OnnxServable
from service.runtime.ort_runtime import OrtRuntime
from service.scheduling.planning import Planner
from service.scheduling.pool import Pool
from service.scheduling.runner import Resources, Runner
from tests.graph.analysis.masked import ATTENTION, encoder, masked, tokens
from tests.graph.analysis.validating import validate
from tests.support.models import bare_session, parse

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Rig:
    """Also the pool's only session, which records each run's shape and may spend time on it."""

    device = "cpu"

    def __init__(self, folder, model=None, seconds=0, **settings):
        analysis, file = validate(folder, model or encoder())
        self._session, self._bare, self._seconds = OrtRuntime().open_cpu(file, 1), bare_session(file), seconds
        resources = Resources(on_poisoned=pytest.fail, audit_share=0)
        self._servable = OnnxServable(
            Runner("m", 1, analysis, Pool([self]), Settings(**settings), VersionMeter(), resources)
        )
        self.shapes = []

    def run(self, outputs, feeds, cancellation=None):
        self.shapes.append(feeds["a"].shape)
        end = time.thread_time() + self._seconds
        while time.thread_time() < end:
            pass
        return self._session.run(outputs, feeds, cancellation)

    def submit(self, feeds):
        return self._servable.predict(feeds, self._servable.signature.output_names, time.perf_counter() + 60, bool)

    def check(self, feeds, answer):
        for found, expected in zip(answer.outputs, self._bare.run(None, feeds), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4, strict=True)

    async def runs_of(self, *requests):
        """The shapes of the runs that answer requests which arrive together."""
        self.shapes.clear()
        for feeds, answer in zip(requests, await asyncio.gather(*map(self.submit, requests)), strict=True):
            self.check(feeds, answer)
        return self.shapes


def of_lengths(*lengths):
    return [tokens("1" * length) for length in lengths]


async def test_near_lengths_share_a_run_as_long_as_its_longest_and_the_oldest_goes_first(tmp_path):
    assert await Rig(tmp_path).runs_of(*of_lengths(60, 10, 30, 11, 31, 10, 29)) == [(1, 60), (3, 11), (3, 31)]


async def test_requests_with_several_rows_holes_and_left_padding_are_padded(tmp_path):
    requests = tokens("1101110111", "0000000111"), tokens("11111111100"), tokens("000000000001")
    assert await Rig(tmp_path, max_batch_rows=3).runs_of(*requests) == [(3, 11), (1, 12)]


@pytest.mark.parametrize("masks", [("0000000000",), ("1111111111", "0000000000")])
async def test_a_request_unlike_the_probes_merges_only_with_its_own_shape(tmp_path, masks):
    odd = tokens(*masks)
    assert await Rig(tmp_path).runs_of(odd, *of_lengths(11), odd) == [(2 * len(masks), 10), (1, 11)]


async def test_a_mask_with_another_value_is_not_padded(tmp_path):
    assert sorted(await Rig(tmp_path).runs_of(tokens("1111121111"), *of_lengths(11))) == [(1, 10), (1, 11)]


async def test_a_mask_that_is_broadcast_is_not_padded(tmp_path):
    broadcast = tokens("1" * 10) | {"b": np.ones((1, 1), np.int64)}
    assert await Rig(tmp_path).runs_of(broadcast, *of_lengths(1)) == [(1, 10), (1, 1)]


async def test_floats_that_could_outweigh_the_mask_are_not_padded(tmp_path):
    model = parse("""g (float[N,L] a, float[N,L] b) => (float[N,L] y) <float unit = {1}, float low = {-1e9}> {
        off = Sub (unit, b)  bias = Mul (off, low)  biased = Add (a, bias)  y = Softmax (biased) }""")
    requests = [
        {"a": np.full((1, length), value, np.float32), "b": np.ones((1, length), np.float32)}
        for length, value in ((20, -2e9), (21, 1), (22, -3))
    ]
    assert await Rig(tmp_path, model).runs_of(*requests) == [(1, 20), (2, 22)]


async def test_only_the_guilty_request_of_a_padded_run_fails(tmp_path):
    rig, requests = Rig(tmp_path), of_lengths(20, 21, 22)
    requests[2]["a"][0, 0] = 100
    *answers, failure = await asyncio.gather(*map(rig.submit, requests), return_exceptions=True)
    assert rig.shapes[0] == (3, 22)
    assert isinstance(failure, Invalid)
    for feeds, answer in zip(requests[:2], answers, strict=True):
        rig.check(feeds, answer)


def unmasked_mean():
    return masked(f"{ATTENTION} y = ReduceMean <keepdims = 0> (mixed, one)")


@pytest.mark.parametrize(("model", "batching"), [(encoder, "off"), (unmasked_mean, "force")])
async def test_no_setting_pads_without_proof_or_against_the_owners_wish(tmp_path, model, batching):
    assert await Rig(tmp_path, model(), batching=batching).runs_of(*of_lengths(20, 21)) == [(1, 20), (1, 21)]


async def test_a_version_that_keeps_state_is_not_padded(tmp_path):
    analysis, _ = validate(tmp_path, masked(f"{ATTENTION} y = Identity (a)", "float[N,L,4] mixed, int64[N,L] y"))
    assert Planner(analysis, Settings()).padding is not None
    assert Planner(analysis, Settings(state={"a": "y"})).padding is None


@pytest.mark.parametrize("model", [encoder, unmasked_mean])
async def test_a_slow_models_batches_are_sized_by_positions(tmp_path, model):
    rig = Rig(tmp_path, model(), seconds=0.07)
    await rig.runs_of(*of_lengths(128))
    assert await rig.runs_of(*of_lengths(*[128] * 4, *[8] * 32)) == [(2, 128), (2, 128), (32, 8)]
