"""The `model.py` of Triton's Python backend."""

import triton_python_backend_utils as backend

from benchmarks.peers.model import Model
from benchmarks.peers.plan import given_plan


class TritonPythonModel:
    def initialize(self, _):
        self._model = Model(given_plan())

    def execute(self, requests):
        feeds = [{tensor.name(): tensor.as_numpy() for tensor in request.inputs()} for request in requests]
        return [
            backend.InferenceResponse([backend.Tensor(name, array) for name, array in answer.items()])
            for answer in self._model.answer_all(feeds)
        ]
