import contextlib
import gc
import os
from collections import Counter

import pytest
from hypothesis import settings

# Before any test imports onnxruntime: this turns its telemetry off.
import service  # noqa: F401
from tests.support import forking
from tests.support.server import Server, clean_environment

pytest_plugins = ["tests.store.s3"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


# Their few tests take long, so the run would end with one worker busy.
_STARTED_FIRST = (
    "tests/soak/",
    "tests/test_real_models.py",
    "tests/admin/console/",
    "tests/docs/test_examples.py",
    "tests/benchmarks/",
    "tests/workers/",
    "tests/models/test_hostile_requests.py",
)


def pytest_configure(config):
    forking.fork_sandboxes()
    # xdist's workers share those of their parent.
    if not hasattr(config, "workerinput"):
        stack = contextlib.ExitStack()
        config.add_cleanup(stack.close)
        stack.enter_context(forking.preloaded_processes(clean_environment()))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the test files import stays for the whole run, so the garbage collector need never walk it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Under xdist, the long files start first, and then those with the most tests."""
    if hasattr(config, "workerinput"):
        counts = Counter(item.path for item in items)
        items.sort(key=lambda item: (not item.nodeid.startswith(_STARTED_FIRST), -counts[item.path], item.path))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    is_fresh = item.get_closest_marker("fresh_interpreter")
    with forking.fresh_interpreters() if is_fresh else contextlib.nullcontext():
        return (yield)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """With default settings. Each file has its own, so model names need only differ within a file."""
    yield from _shared(Server(tmp_path_factory.mktemp("shared")))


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


def pytest_generate_tests(metafunc):
    """The fixture `gpu` is the first device of each usable provider."""
    if "gpu" in metafunc.fixturenames:
        from tests.support import gpus

        absent = pytest.mark.skip(f"needs a GPU, or `make build/lavapipe`: {gpus.hardware().problem('auto')}")
        found = [pytest.param(each, id=each.provider, marks=pytest.mark.gpu) for each in gpus.first_devices()]
        metafunc.parametrize("gpu", found or [pytest.param(None, marks=[pytest.mark.gpu, absent])], scope="session")


@pytest.fixture
def webgpu(gpu):
    if gpu.provider != "webgpu":
        pytest.skip("is only about WebGPU")


@pytest.fixture(scope="module")
def gpu_server(gpu, tmp_path_factory):
    """As `server`, with that device's provider as the default of its models."""
    from tests.support import gpus

    folder = tmp_path_factory.mktemp("gpu")
    yield from _shared(Server(folder, environment=gpus.ENVIRONMENT, provider=gpu.provider, gpus=gpu.id))


def _shared(server):
    yield server
    assert server.stop() == 0
    assert '"traceback"' not in server.log, server.log[server.log.index('"traceback"') :][:4000]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """CI installs all that any test needs."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"CI allows no skip: {report.longrepr}"
    return report
