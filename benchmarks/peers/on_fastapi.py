"""A FastAPI route that calls the model, with orjson in place of FastAPI's validation and encoder."""

import orjson
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool

from benchmarks.peers.model import Model
from benchmarks.peers.plan import given_plan
from benchmarks.peers.text import LibraryEncoder


def application() -> FastAPI:
    plan, app = given_plan(), FastAPI()
    model = LibraryEncoder(plan) if "text" in plan.inputs else Model(plan)

    @app.post("/predict")
    async def predict(request: Request) -> Response:
        inputs = orjson.loads(await request.body())["inputs"]
        outputs = await run_in_threadpool(model.answer, inputs) if plan.pooled else model.answer(inputs)
        body = orjson.dumps({"outputs": outputs}, option=orjson.OPT_SERIALIZE_NUMPY)
        return Response(body, media_type="application/json")

    return app


if __name__ == "__main__":
    plan = given_plan()
    uvicorn.run(
        "benchmarks.peers.on_fastapi:application",
        factory=True,
        host="127.0.0.1",
        port=plan.port,
        workers=plan.workers,
        # A worker that is importing torch answers no health check for a while.
        timeout_worker_healthcheck=120,
        access_log=False,
        proxy_headers=False,
        log_level="warning",
    )
