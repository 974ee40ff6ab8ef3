"""MLServer, in one process, which is faster than its pool of workers. Several runs at once are threads."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import uvloop
from mlserver import MLModel, MLServer, ModelSettings, Settings
from mlserver.types import InferenceRequest, InferenceResponse, ResponseOutput

from benchmarks.peers.model import Model
from benchmarks.peers.plan import given_plan


class Runtime(MLModel):
    """Each row is one element of `data`: MLServer's batcher can merge and split rows of unequal length only so."""

    async def load(self) -> bool:
        self._plan = given_plan()
        self._model = Model(self._plan)
        self._pool = ThreadPoolExecutor(self._plan.workers)
        return True

    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        if self._plan.workers == 1:
            return self._answer(payload)
        return await asyncio.get_running_loop().run_in_executor(self._pool, self._answer, payload)

    def _answer(self, payload: InferenceRequest) -> InferenceResponse:
        columns, rows = {tensor.name: tensor.data.root for tensor in payload.inputs}, payload.inputs[0].shape[0]
        answers = self._model.answer_all(
            [{name: column[row : row + 1] for name, column in columns.items()} for row in range(rows)]
        )
        outputs = [
            ResponseOutput(
                name=name, datatype=datatype, shape=[rows], data=[answer[name].ravel().tolist() for answer in answers]
            )
            for name, (datatype, _) in self._plan.outputs.items()
        ]
        return InferenceResponse(model_name=self.name, outputs=outputs)


async def serve() -> None:
    plan = given_plan()
    settings = Settings(
        host="127.0.0.1",
        http_port=plan.port,
        grpc_port=plan.spare_port,
        metrics_endpoint=None,
        metrics_dir=plan.folder,
        environments_dir=plan.folder,
        parallel_workers=0,
        gzip_enabled=False,
        debug=False,
    )
    batching = {"max_batch_size": plan.batch, "max_batch_time": 0.001} if plan.batch > 1 else {}
    await MLServer(settings).start([ModelSettings(name="model", implementation=Runtime, **batching)])


if __name__ == "__main__":
    uvloop.run(serve())
