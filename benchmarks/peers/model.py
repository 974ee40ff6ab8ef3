"""The model as every peer runs it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime

from benchmarks.peers.plan import Plan

_DTYPES = {"FP32": np.float32, "INT64": np.int64}
_MASK = "attention_mask"


def open_session(plan: Plan) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = plan.threads
    # As exact as ortserve's default.
    provider = ("CUDAExecutionProvider", {"use_tf32": 0}) if plan.device == "gpu" else ("CPUExecutionProvider", {})
    session = onnxruntime.InferenceSession(plan.file, options, [provider])
    if provider[0] not in session.get_providers():
        raise RuntimeError(f"onnxruntime could not use {provider[0]}")
    return session


class Model:
    def __init__(self, plan: Plan) -> None:
        self._session = open_session(plan)
        self._dtypes = {name: _DTYPES[datatype] for name, (datatype, _) in plan.inputs.items()}
        self._outputs = list(plan.outputs)

    def answer(self, request: Mapping[str, Any]) -> dict[str, Any]:
        return self._run({name: np.asarray(request[name], dtype) for name, dtype in self._dtypes.items()})

    def answer_all(self, requests: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """One run for requests of one row each."""
        if len(requests) == 1:
            return [self.answer(requests[0])]
        if _MASK in self._dtypes:
            return self._answer_padded(requests)
        outputs = self.answer({name: [request[name][0] for request in requests] for name in self._dtypes})
        return [{name: array[row : row + 1] for name, array in outputs.items()} for row in range(len(requests))]

    def _answer_padded(self, requests: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        lengths = [len(request[_MASK][0]) for request in requests]
        feeds = {name: np.zeros((len(requests), max(lengths)), dtype) for name, dtype in self._dtypes.items()}
        for name, array in feeds.items():
            for row, request in enumerate(requests):
                array[row, : lengths[row]] = request[name][0]
        outputs = self._run(feeds)
        return [
            {name: array[row : row + 1, :length] for name, array in outputs.items()}
            for row, length in enumerate(lengths)
        ]

    def _run(self, feeds: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self._outputs, self._session.run(self._outputs, feeds), strict=True))
