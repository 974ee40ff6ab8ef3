import asyncio
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from service.models.python import polling
from service.scheduling.timeline import Run


@pytest.mark.parametrize(
    ("cpus", "requests", "seconds", "pause", "polls"),
    [
        pytest.param(2, 1, 0.0002, 0.001, True, id="quick"),
        pytest.param(1, 1, 0.0002, 0.001, False, id="one core"),
        pytest.param(2, 2, 0.0002, 0.001, False, id="batches"),
        pytest.param(2, 1, 0.002, 0.001, False, id="slow"),
        pytest.param(2, 1, 0.0002, 0.01, False, id="sparse"),
    ],
)
@pytest.mark.parametrize("hangs", [False, True])
def test_the_loop_stays_awake_only_during_quick_lone_runs(monkeypatch, cpus, requests, seconds, pause, polls, hangs):
    clock = Mock(return_value=seconds + pause)
    monkeypatch.setattr(polling, "time", SimpleNamespace(perf_counter=clock))

    async def is_awake():
        clock.reset_mock()
        for _ in range(10):
            await asyncio.sleep(0)
        return clock.call_count > 1

    async def two_runs():
        poller = polling.RunPolling(cpus)
        first, second = (Run("cpu", requests, requests, started) for started in (0, seconds + pause))
        first.ended, second.ended = seconds, second.started + seconds
        poller.ended(first)
        poller.started(second)
        assert await is_awake() == polls
        if hangs:
            clock.return_value += 0.002
        else:
            poller.ended(second)
        assert not await is_awake()

    asyncio.run(two_runs())
