import numpy as np
import triton_python_backend_utils as pb_utils

LABELS = np.array(["negative", "neutral", "positive"], object)


class TritonPythonModel:
    def execute(self, requests):
        return [self.label(request) for request in requests]

    def label(self, request):
        probabilities = pb_utils.get_input_tensor_by_name(request, "probabilities").as_numpy()
        label = pb_utils.Tensor("label", LABELS[probabilities.argmax(axis=1, keepdims=True)])
        score = pb_utils.Tensor("score", probabilities.max(axis=1, keepdims=True))
        return pb_utils.InferenceResponse([label, score])
