"""Proves a device by a run whose answer numpy knows. Opening a session is no proof: cuDNN loads lazily."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from service.graph.files import parse_text
from service.runtime.agreement import GPU_TOLERANCE, agree
from service.runtime.session import Session, SessionError

# MatMul needs cuBLAS and Conv needs cuDNN. All operands are inputs, so that nothing is folded away.
_MODEL = b"""
<ir_version: 10, opset_import: ["" : 21]>
proof (float[1, 1, 8, 8] x, float[8, 8] matrix, float[1, 1, 3, 3] kernel) => (float[1, 1, 6, 6] y) {
    product = MatMul (x, matrix)
    y = Conv (product, kernel)
}
"""
_SHAPES = {"x": (1, 1, 8, 8), "matrix": (8, 8), "kernel": (1, 1, 3, 3)}


def why_it_fails(open_session: Callable[[Path], Session]) -> str | None:
    random = np.random.default_rng(0)
    feeds = {name: random.standard_normal(shape, dtype=np.float32) for name, shape in _SHAPES.items()}
    windows = np.lib.stride_tricks.sliding_window_view(feeds["x"] @ feeds["matrix"], (3, 3), axis=(2, 3))
    expected = (windows * feeds["kernel"]).sum(axis=(-2, -1))
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "proof.onnx")
        model.write_bytes(parse_text(_MODEL).SerializeToString())
        try:
            session = open_session(model)
            (found,) = session.run(["y"], feeds)
        except SessionError as error:
            return str(error)
    elsewhere = [names for device, names in session.operators_by_device.items() if device != session.device]
    if any(elsewhere):
        return f"onnxruntime ran {', '.join(elsewhere[0])} on the CPU instead; reinstall onnxruntime-gpu"
    if not agree(expected, found, GPU_TOLERANCE):
        return "its answer differs from numpy's; check the hardware and its driver"
    return None
