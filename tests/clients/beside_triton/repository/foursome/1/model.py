import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        company = pb_utils.Tensor("company", np.array([[len(requests)]], np.int32))
        return [
            pb_utils.InferenceResponse([pb_utils.Tensor("y", request.inputs()[0].as_numpy() + 1), company])
            for request in requests
        ]
