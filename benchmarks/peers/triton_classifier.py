"""The `model.py` that stands in for Triton's ONNX backend in benchmarks/ensemble.py: one run for all its requests."""

import json
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import triton_python_backend_utils as backend

_INPUTS = ("input_ids", "attention_mask")


class TritonPythonModel:
    def initialize(self, args):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(json.loads(args["model_config"])["parameters"]["threads"]["string_value"])
        file = f"{backend.get_model_dir()}/model.onnx"
        self._session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])

    def execute(self, requests):
        parts = {
            name: [backend.get_input_tensor_by_name(each, name).as_numpy() for each in requests] for name in _INPUTS
        }
        (rows,) = self._session.run(None, {name: np.concatenate(arrays) for name, arrays in parts.items()})
        responses, start = [], 0
        for ids in parts["input_ids"]:
            responses.append(
                backend.InferenceResponse([backend.Tensor("probabilities", rows[start : start + len(ids)])])
            )
            start += len(ids)
        return responses
