"""The files of small Python models and ensembles, which take `x` and give `y`."""

from tests.support.triton import BATCHED

PORTS = """max_batch_size: 8
input [ { name: "x", data_type: TYPE_FP32, dims: [ 4 ] } ]
output [ { name: "y", data_type: TYPE_FP32, dims: [ 4 ] } ]
"""
PYTHON = f'backend: "python"\n{PORTS}'


def code(expression, initialize="pass", more=""):
    """A model.py whose `y` is this expression of `x`."""
    return f"""import os
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def initialize(self, args):
        {initialize}

    def execute(self, requests):
        inputs = [pb_utils.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", {expression})]) for x in inputs]
{more}"""


def python_model(name, expression, **parts):
    return {f"{name}/config.pbtxt": PYTHON, f"{name}/1/model.py": code(expression, **parts)}


def chain(name, *steps, ports=BATCHED):
    """An ensemble in which each step's `y` is the next one's `x`. Like one from git, it has no version folder."""
    tensors = ["x", *(f"t{position}" for position in range(1, len(steps))), "y"]
    listed = ", ".join(
        f'{{ model_name: "{step}" model_version: -1 input_map {{ key: "x" value: "{source}" }} '
        f'output_map {{ key: "y" value: "{target}" }} }}'
        for step, source, target in zip(steps, tensors, tensors[1:], strict=False)
    )
    return {f"{name}/config.pbtxt": f'platform: "ensemble"\n{ports}ensemble_scheduling {{ step [ {listed} ] }}'}
