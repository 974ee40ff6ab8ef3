"""Calls the model that the request names, and then twice at once on that answer."""

import asyncio

import numpy as np
import triton_python_backend_utils as pb_utils


def call(model, x):
    name, _, version = model.partition(":")
    return pb_utils.InferenceRequest(
        model_name=name,
        model_version=int(version or -1),
        requested_output_names=["y"],
        inputs=[pb_utils.Tensor("x", x)],
    )


def y_of(response):
    return pb_utils.get_output_tensor_by_name(response, "y").as_numpy()


class TritonPythonModel:
    async def execute(self, requests):
        return [await self.answer(request) for request in requests]

    async def answer(self, request):
        model = pb_utils.get_input_tensor_by_name(request, "model").as_numpy()[0].decode()
        y = pb_utils.get_input_tensor_by_name(request, "x").as_numpy()
        first = call(model, y).exec()
        if not first.has_error():
            others = await asyncio.gather(*(call(model, y_of(first) + step).async_exec() for step in (1, 2)))
            y = np.concatenate([y_of(each) for each in (first, *others)])
        failed = pb_utils.Tensor("failed", np.array([first.has_error()]))
        return pb_utils.InferenceResponse([pb_utils.Tensor("y", y), failed])
