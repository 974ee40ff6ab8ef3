"""Tells, as JSON, what the server has told it."""

import json
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.args = args

    def execute(self, requests):
        return [self.answer(request, len(requests)) for request in requests]

    def answer(self, request, company):
        topic = pb_utils.get_input_tensor_by_name(request, "topic")
        report = {
            b"arguments": self.args | {"model_config": None, "folder": str(Path(pb_utils.get_model_dir()))},
            b"configuration": json.loads(self.args["model_config"]),
            b"tensor": [topic.name(), list(topic.shape()), topic.is_cpu(), str(topic.as_numpy().dtype)],
            b"request": {
                "id": request.request_id(),
                "sequence": request.correlation_id(),
                "flags": request.flags(),
                "parameters": json.loads(request.parameters()),
                "outputs": sorted(request.requested_output_names()),
                "company": company,
            },
        }[topic.as_numpy()[0]]
        pb_utils.Logger.log_info("reporting")
        text = np.array([json.dumps(report, sort_keys=True)], object)
        unused = np.zeros(1, np.float32)
        return pb_utils.InferenceResponse([pb_utils.Tensor("report", text), pb_utils.Tensor("unused", unused)])
