import pytest

from tests.support.fuzzing import SEED
from tests.support.models import adding, onnx_text
from tests.support.server import ROOT, Server
from tests.support.streaming import TOTAL_STATE, total

MIXED = """g (float[N,2] f, int8[N] i, bool[N] b, string[N] s, float16[N] h, seq(float[]) q)
    => (float[N,2] f2, int8[N] i2, bool[N] b2, string[N] s2, float16[N] h2, seq(float[]) q2) {
    f2 = Log (f) i2 = Neg (i) b2 = Not (b) s2 = Identity (s) h2 = Identity (h) q2 = Identity (q) }"""


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    """A server of the fuzzers' own, with limits that keep any generated request cheap."""
    server = Server(
        tmp_path_factory.mktemp("fuzz"), device="cpu", run_timeout_s=20, max_run_memory_mb=256, max_output_mb=16
    )
    server.publish("mixed", onnx_text(MIXED))
    server.publish("settable", adding(1))
    server.publish("total", total(), state=TOTAL_STATE)
    server.publish("iris", (ROOT / "docs/examples/iris.onnxtxt").read_text())
    yield server
    assert server.stop() == 0
    # The second is a bug in a child process, which its caller sees as a 422.
    for sign in ('"traceback"', '.py\\", line'):
        assert sign not in server.log, f"FUZZ_SEED={SEED}: {server.log[server.log.index(sign) :][:4000]}"
