"""Fails, or returns other tensors than it declares, in the way that the request names."""

import numpy as np
import triton_python_backend_utils as pb_utils

Y, TEXT = np.ones((1, 3), np.float32), np.array([b"text"], object)
OUTPUTS = {
    "none": {"y": Y, "text": TEXT},
    "other order": {"text": TEXT, "y": Y},
    "other datatype": {"y": Y.astype(np.float64), "text": TEXT},
    "other size": {"y": Y[:, :2], "text": TEXT},
    "other rank": {"y": Y[0], "text": TEXT},
    "scalar": {"y": np.array(1, np.float32), "text": TEXT},
    "empty": {"y": Y[:0], "text": TEXT[:0]},
    "missing output": {"text": TEXT},
    "undeclared output": {"y": Y, "text": TEXT, "more": Y},
    "objects": {"y": Y, "text": np.array(["naïve", b"\xff\x00", 1, 2.5, None], object)},
    "fixed-width bytes": {"y": Y, "text": np.array([b"a", b"bcd"])},
}


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request.inputs()[0].as_numpy()[0].decode()) for request in requests]

    def answer(self, habit):
        if habit == "exception":
            raise ValueError("the model's own words")
        if habit == "model exception":
            raise pb_utils.TritonModelException("the model's own words")
        if habit.isupper():
            error = pb_utils.TritonError("the model's own words", getattr(pb_utils.TritonError, habit))
            return pb_utils.InferenceResponse(error=error)
        return pb_utils.InferenceResponse([pb_utils.Tensor(name, array) for name, array in OUTPUTS[habit].items()])
