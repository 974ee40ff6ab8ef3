"""Multiplies by its parameter and by its version, in place. The tests copy it as version 2."""

import json

import triton_python_backend_utils as pb_utils
from arithmetic import negated


class TritonPythonModel:
    def initialize(self, args):
        config = json.loads(args["model_config"])
        self.factor = float(config["parameters"]["factor"]["string_value"]) * int(args["model_version"])
        self.dtype = pb_utils.triton_string_to_numpy(pb_utils.get_output_config_by_name(config, "y")["data_type"])

    def execute(self, requests):
        return [self.answer(pb_utils.get_input_tensor_by_name(request, "x").as_numpy()) for request in requests]

    def answer(self, x):
        opposite = pb_utils.Tensor("negated", negated(x))
        x *= self.factor
        return pb_utils.InferenceResponse([pb_utils.Tensor("y", x.astype(self.dtype)), opposite])
