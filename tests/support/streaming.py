"""Streaming models, and a caller that takes turns."""

import numpy as np

from tests.support.models import onnx_text

FEATURES, HIDDEN = 3, 4
LSTM_STATE = "h0=hn,c0=cn"


def _weights(name, *shape):
    values = np.random.default_rng(list(name.encode())).normal(scale=0.6, size=shape)
    return f"float{list(shape)} {name} = {{{', '.join(f'{value:.4f}' for value in values.ravel())}}}"


def lstm(x="T,N,3", state="1,N,4", y="T,N,4"):
    """Time-major, as the operator itself is."""
    weights = f"{_weights('w', 1, 4 * HIDDEN, FEATURES)}, {_weights('r', 1, 4 * HIDDEN, HIDDEN)}, int64[1] a = {{1}}"
    return onnx_text(f"""g (float[{x}] x, float[{state}] h0, float[{state}] c0)
        => (float[{y}] y, float[{state}] hn, float[{state}] cn) <{weights}> {{
        all, hn, cn = LSTM <hidden_size = {HIDDEN}> (x, w, r, "", "", h0, c0) y = Squeeze (all, a) }}""")


def stacked_gru(last="hn = Concat <axis = 0> (first, second)"):
    """Two layers with the batch first, in the form of PyTorch's export and with its made-up dimension names."""
    weights = ", ".join(
        _weights(name, 1, 3 * HIDDEN, width)
        for name, width in {"w1": FEATURES, "r1": HIDDEN, "w2": HIDDEN, "r2": HIDDEN}.items()
    )
    return onnx_text(f"""g (float[x_0,x_1,3] x, float[2,h0_1,4] h0) => (float[y_0,y_1,4] y, float[2,hn_1,4] hn)
        <{weights}, int64[1] i0 = {{0}}, int64[1] i1 = {{1}}, int64[1] i2 = {{2}}> {{
        t = Transpose <perm = [1, 0, 2]> (x) a = Slice (h0, i0, i1, i0) b = Slice (h0, i1, i2, i0)
        low, first = GRU <hidden_size = {HIDDEN}> (t, w1, r1, "", "", a) middle = Squeeze (low, i1)
        high, second = GRU <hidden_size = {HIDDEN}> (middle, w2, r2, "", "", b) top = Squeeze (high, i1)
        y = Transpose <perm = [1, 0, 2]> (top) {last} }}""")


def total(factor=1):
    """A running total, whose factor shows which version added each term."""
    return onnx_text(f"""g (float[N] x, float[N] before) => (float[N] y, float[N] after) <float k = {{{factor}}}> {{
        term = Mul (x, k) after = Add (before, term) y = Identity (after) }}""")


TOTAL_STATE = "before=after"

CACHE = onnx_text("""g (float[N,T,2] x, float[N,P,2] past) => (float[N,2] y, float[N,Q,2] present)
    <int64[1] a = {1}> { present = Concat <axis = 1> (past, x) y = ReduceMean <keepdims = 0> (present, a) }""")


def signal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def turn(server, model, identity, inputs, timeout_ms=None, outputs=None, **sequence):
    inputs = inputs.tolist() if isinstance(inputs, np.ndarray) else inputs
    return server.predict(model, inputs, sequence={"id": identity, **sequence}, timeout_ms=timeout_ms, outputs=outputs)


def answer(*arguments, **fields):
    """The output `y` of a turn that succeeds."""
    reply = turn(*arguments, **fields)
    assert reply.status_code == 200, reply.text
    return reply.json()["outputs"]["y"]
