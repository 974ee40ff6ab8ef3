"""From IR version 4, a weight that is listed as an input is a default that a request may override."""

import numpy as np
import onnx

from tests.graph.edits.editing import answers, draft_after, edited
from tests.support.models import parse

MODEL = parse("g (float[N,2] x, float[2,2] w) => (float[N,2] y) <float[2,2] w = {1, 2, 3, 4}> { y = MatMul (x, w) }")
QUANTIZE = {"op": "quantize", "method": "weights"}


def test_quantize_names_the_edit_that_lets_it_work():
    (warning,) = draft_after(MODEL, [QUANTIZE]).warnings
    assert "the weights 'w' are also inputs" in warning
    assert "`extract`" in warning
    assert "`optimize`" not in warning

    result = edited(MODEL, {"op": "extract", "inputs": ["x"], "outputs": ["y"]}, QUANTIZE)
    assert {onnx.TensorProto.INT8, onnx.TensorProto.UINT8} & {each.data_type for each in result.graph.initializer}
    np.testing.assert_allclose(answers(result, x=np.ones((1, 2), np.float32))["y"], [[4, 6]], atol=0.05)
