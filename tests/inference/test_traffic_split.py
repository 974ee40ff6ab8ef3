"""A routing key keeps its version."""

import json
from collections import Counter
from itertools import pairwise

import pytest

from service.inference.traffic_split import choose_versions
from tests.support.models import adding
from tests.support.wire import at_once, request

KEYS = [b"user-%d" % number for number in range(2000)]


@pytest.mark.parametrize("weights", [{1: 0.9, 2: 0.1}, {3: 1, 1: 2, 7: 5}])
@pytest.mark.parametrize("keys", [KEYS, [None] * 20_000])
def test_the_shares_follow_the_weights(weights, keys):
    shares = {version: count / len(keys) for version, count in Counter(choose_versions("m", weights, keys)).items()}
    assert shares == pytest.approx({number: each / sum(weights.values()) for number, each in weights.items()}, abs=0.03)


@pytest.mark.parametrize(("baseline", "candidate"), [(1, 2), (2, 1)])
def test_a_rising_share_moves_keys_only_to_the_candidate(baseline, candidate):
    def moved(share):
        versions = choose_versions("m", dict(sorted({baseline: 1 - share, candidate: share}.items())), KEYS)
        return {key for key, version in zip(KEYS, versions, strict=True) if version == candidate}

    assert all(fewer < more for fewer, more in pairwise(map(moved, (0.01, 0.1, 0.5, 0.9))))


def test_a_key_gets_one_version_in_every_process_whether_queued_or_inline(server):
    for amount in (1, 2):
        server.publish("split", adding(amount))
    assert server.http.put("/models/split/aliases/ab", json={"weights": {"1": 0.5, "2": 0.5}}).is_success
    keys, body = KEYS[:24], json.dumps({"model": "split:ab", "inputs": [0]})
    requests = [request(body, f"X-Routing-Key: {key.decode()}", target="/predict") for key in keys]
    expected = choose_versions("split", {1: 0.5, 2: 0.5}, keys)
    assert set(expected) == {1, 2}
    for _ in range(3):
        assert [json.loads(content)["outputs"]["y"][0] for *_, content in at_once(server, requests)] == expected
    for key, version in zip(keys, expected, strict=True):
        reply = server.http.post("/predict", content=body, headers={"X-Routing-Key": key, "Accept": "text/csv"})
        assert reply.headers["X-Model-Version"] == str(version)
