"""Keeps a total for each sequence, and reports its control inputs."""

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.totals = {}

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        sequence = inputs["ID"].item()
        self.totals[sequence] = inputs["x"] + (0 if inputs["START"].item() else self.totals[sequence])
        controls = [(name, str(array.dtype), array.tolist()) for name, array in sorted(inputs.items())]
        report = np.array([[repr((controls, request.flags(), request.correlation_id()))]], object)
        total = pb_utils.Tensor("y", self.totals[sequence])
        return pb_utils.InferenceResponse([total, pb_utils.Tensor("report", report)])
