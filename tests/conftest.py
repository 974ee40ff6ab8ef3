import os
from functools import cache

import pytest
from hypothesis import settings

# Before any test imports onnxruntime: this turns its telemetry off.
import service  # noqa: F401
from tests.support.server import Server

pytest_plugins = ["tests.support.s3"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """With default settings. Each file has its own, so model names need only differ within a file."""
    shared = Server(tmp_path_factory.mktemp("shared"))
    yield shared
    assert shared.stop() == 0
    assert '"traceback"' not in shared.log, shared.log[shared.log.index('"traceback"') :][:4000]


@pytest.fixture
def start_server(tmp_path):
    """Starts servers of the test's own. They share one store, so a second call is a restart."""
    started = []

    def start(*arguments, **settings):
        started.append(Server(tmp_path, *arguments, **settings))
        return started[-1]

    yield start
    for each in started:
        each.stop()


@cache
def _cuda_problem():
    from service.runtime.cuda import discover

    return discover().cuda_problem


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (problem := _cuda_problem()):
        pytest.skip(f"needs a GPU: {problem}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """In CI, only a missing GPU excuses a test."""
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"CI allows no skip but gpu: {report.longrepr}"
    return report
