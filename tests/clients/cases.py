"""The models that the clients call, and values at the edges of each datatype."""

import ml_dtypes
import numpy as np

from tests.support.models import adding, bare_session, onnx_text
from tests.support.server import ROOT

SERVER_PYTHON = str(ROOT / ".venv/bin/python")


def _integers(dtype):
    return np.array([[np.iinfo(dtype).min, np.iinfo(dtype).max, 1], [2, 3, 5]], dtype)


def _floats(dtype):
    limits = ml_dtypes.finfo(dtype)
    return np.array([[limits.min, limits.max, limits.tiny], [0.1, -2.5, 0]], dtype)


VALUES = {
    "BOOL": np.array([[True, False, False], [False, True, True]]),
    **{f"{kind.upper()}{bits}": _integers(f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": _floats(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": _floats(ml_dtypes.bfloat16),
    "BYTES": np.array([["", "plain", "naïve 雪"], ['a "quote"\n', "x" * 300, "7"]], object),
}
_ONNX_TYPES = {"FP16": "float16", "FP32": "float", "FP64": "double", "BF16": "bfloat16", "BYTES": "string"}


def _mirror(datatype):
    """Reverses each row, so that an echo of the request's bytes would not pass."""
    kind = _ONNX_TYPES.get(datatype, datatype.lower())
    return onnx_text(
        f"g ({kind}[N,3] x) => ({kind}[N,3] y) <int64[3] order = {{2, 1, 0}}> {{ y = Gather <axis = 1> (x, order) }}"
    )


SCORER = onnx_text("""g (float[N,2] a, float[N,2] b) => (float[N,4] scores, int64[N] best)
    <float[2,4] w = {0.5, -1, 2, 0.25, 1.5, 0.75, -2, 1}> {
    both = Add (a, b) logits = MatMul (both, w) scores = Softmax (logits)
    best = ArgMax <axis = 1, keepdims = 0> (scores) }""")
ROWS = {
    "a": np.array([[1, 0.5], [-1, 0.25], [0.5, -2]], np.float32),
    "b": np.array([[0.25, 1], [0, 0.5], [1, 1]], np.float32),
}
SCORES, BEST = bare_session(SCORER).run(None, ROWS)

TALLY = onnx_text("g (float[N] x, float[N] t) => (float[N] y, float[N] u) { y = Add (x, t) u = Identity (y) }")


def publish_all(server):
    for datatype in VALUES:
        server.publish(f"mirror-{datatype}", _mirror(datatype))
    server.publish("scorer", SCORER)
    server.publish("tally", TALLY, state="t=u")
    server.publish("plus", adding(1))
    server.publish("plus", adding(2))
    # It waits for a full batch, so a lone request stays in its queue.
    server.publish("patient", adding(1), max_batch_rows=64, max_wait_ms=60_000)


def assert_mirrored(answer, sent):
    if sent.dtype == object:
        texts = [each.decode() if isinstance(each, bytes) else each for each in answer.flat]
        answer = np.array(texts, object).reshape(answer.shape)
    assert (answer.dtype, answer.shape, answer.tolist()) == (sent.dtype, sent.shape, sent[:, ::-1].tolist())
