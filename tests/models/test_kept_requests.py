from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from service.core.settings import Settings
from service.core.tensors import Signature, Spec
from service.models import kept_requests
from service.models.kept_requests import KeptRequests
from service.models.onnx import OnnxServable

SIGNATURE = Signature((Spec("x", "float32", ("N", "F")),), ())


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, time=lambda: clock.now, monotonic=lambda: clock.now)
    monkeypatch.setattr(kept_requests, "time", clock)
    return clock


def servable(mergeable=True):
    return Mock(OnnxServable, signature=SIGNATURE, analysis=SimpleNamespace(mergeable=mergeable, row_axes=None))


def keeping(*models, most_bytes=2**30, **settings):
    kept = KeptRequests(lambda _: Settings(**{"keep_requests": 1000} | settings), most_bytes)
    for name in models:
        kept.follow(SimpleNamespace(name=name, versions={1}))
    return kept


def arrays(kept, model="m", kind="recent"):
    return [request.feeds["x"] for request in kept.read(model, kind)]


def test_a_batch_is_kept_as_its_requests_and_none_is_a_view():
    kept, batch = keeping("m"), np.arange(6.0).reshape(6, 1)
    kept.offer("m", servable(), {"x": batch}, [1, 3, 2])
    assert [each.ravel().tolist() for each in arrays(kept)] == [[0], [1, 2, 3], [4, 5]]
    assert all(each.base is None for each in arrays(kept))


def test_a_flood_is_sampled_at_a_fixed_rate(clock):
    kept = keeping("m", keep_requests=200)
    for tick in range(1000):
        clock.now = tick / 100
        kept.offer("m", servable(), {"x": np.full((64, 1), clock.now)}, [1] * 64)
    # 6,400 requests a second were offered, and the sample still spans two seconds.
    assert len(arrays(kept)) == 200
    assert arrays(kept)[-1].item() - arrays(kept)[0].item() == pytest.approx(2, abs=0.1)


def test_a_long_request_is_thinned_only_if_its_rows_are_independent_and_it_did_not_disagree():
    kept, feeds = keeping("m"), {"x": np.arange(640.0).reshape(640, 1)}
    kept.offer("m", servable(), feeds)
    kept.offer("m", servable(mergeable=False), feeds)
    kept.offer("m", servable(), feeds, disagreed=True)
    assert arrays(kept)[0].ravel().tolist() == list(range(0, 640, 10))
    assert (len(arrays(kept)[1]), len(arrays(kept, kind="disagreed")[0])) == (640, 640)


@pytest.mark.parametrize("value", [np.zeros((1, 300_000), np.uint8), np.array([["a" * 300_000]], object)])
def test_a_models_bytes_are_limited_and_a_request_that_cannot_fit_displaces_nothing(value):
    kept = keeping("m", keep_requests_mb=1)
    for each in [value] * 5 + [value.repeat(4, axis=1)]:
        kept.offer("m", servable(), {"x": each})
    assert [each.shape for each in arrays(kept)] == [value.shape] * 3


def test_at_the_limit_of_the_process_the_largest_sample_gives_way():
    kept = keeping("small", "large", most_bytes=100_000)
    for model, size in [("small", 10)] * 3 + [("large", 30_000)] * 9 + [("small", 15_000)]:
        kept.offer(model, servable(), {"x": np.zeros((1, size), np.uint8)})
    assert (len(arrays(kept, "small")), len(arrays(kept, "large"))) == (4, 2)


def test_maps_and_requests_for_a_model_that_keeps_none_are_ignored():
    kept = keeping("m")
    kept.offer("m", servable(), {"x": {"a": 1.0}})
    kept.offer("deleted", servable(), {"x": np.zeros((1, 1))})
    assert kept.size == 0
