"""The script that ortserve replaces: `python -m benchmarks.baseline MODEL PORT def|async`."""

import sys
from typing import Any

import numpy as np
import onnxruntime
import uvicorn
from fastapi import FastAPI
from fastapi.responses import JSONResponse
from pydantic import BaseModel

_DTYPES = {"tensor(float)": np.float32, "tensor(int64)": np.int64}


class Body(BaseModel):
    inputs: dict[str, list[Any]]


def main(model: str, port: str, style: str) -> None:
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    dtypes = {argument.name: _DTYPES[argument.type] for argument in session.get_inputs()}
    names = [argument.name for argument in session.get_outputs()]

    def predict(body: Body) -> JSONResponse:
        results = session.run(names, {name: np.array(data, dtypes[name]) for name, data in body.inputs.items()})
        # A response of its own, since FastAPI's encoder would walk every number.
        return JSONResponse({"outputs": {name: array.tolist() for name, array in zip(names, results, strict=True)}})

    async def predict_on_the_loop(body: Body) -> JSONResponse:
        return predict(body)

    app = FastAPI()
    app.post("/predict")(predict_on_the_loop if style == "async" else predict)
    uvicorn.run(app, host="127.0.0.1", port=int(port), access_log=False, log_level="warning")


if __name__ == "__main__":
    main(*sys.argv[1:])
