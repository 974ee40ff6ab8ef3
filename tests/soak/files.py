"""The models of a soak. Each has weights of its own, and its number in the last column of every answer."""

import hashlib

import numpy as np
from onnx import numpy_helper

from tests.support.models import bare_session, parse

ROWS = np.random.default_rng(0).standard_normal((256, 32), np.float32)
_GRAPH = "g (float[N, 32] x) => (float[N, 11] y) { h = MatMul (x, a)  r = Relu (h)  y = Gemm (r, b, c) }"


class Files:
    def __init__(self):
        # By a file's number, what bare onnxruntime answers to each of ROWS alone.
        self.expected = {}
        self.number_of = {}

    def make(self, number, width=64):
        random, model = np.random.default_rng(number), parse(_GRAPH)
        a, b = (random.standard_normal(shape, np.float32) / shape[0] ** 0.5 for shape in ((32, width), (width, 11)))
        b[:, -1] = 0
        weights = {"a": a, "b": b, "c": np.array([0] * 10 + [number], np.float32)}
        model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
        session, content = bare_session(model), model.SerializeToString()
        self.expected[number] = np.concatenate([session.run(None, {"x": row[None]})[0] for row in ROWS])
        self.number_of[hashlib.sha256(content).hexdigest()] = number
        return content

    def answered_by(self, rows, answer):
        """The number of the file whose answer this is, or None."""
        found = np.array(answer)
        expected = self.expected.get(round(found[0, -1]))
        is_right = expected is not None and expected[rows].shape == found.shape
        return round(found[0, -1]) if is_right and np.allclose(found, expected[rows], 1e-4, 1e-4) else None
