"""mosec, with orjson."""

import sys
from typing import Any

import mosec
import orjson

from benchmarks.peers.plan import given_plan


class Single(mosec.Worker):
    def __init__(self) -> None:
        # Imported here, so that the supervising process spends neither time nor memory on onnxruntime.
        from benchmarks.peers.model import Model
        from benchmarks.peers.text import OnnxEncoder

        super().__init__()
        plan = given_plan()
        self.model = OnnxEncoder(plan) if "text" in plan.inputs else Model(plan)

    def deserialize(self, data: bytes) -> Any:
        return orjson.loads(data)["inputs"]

    def serialize(self, data: Any) -> bytes:
        return orjson.dumps({"outputs": data}, option=orjson.OPT_SERIALIZE_NUMPY)

    def forward(self, data: Any) -> Any:
        return self.model.answer(data)


class Batched(Single):
    def forward(self, data: Any) -> Any:
        return self.model.answer_all(data)


if __name__ == "__main__":
    plan = given_plan()
    sys.argv += ["--address", "127.0.0.1", "--port", str(plan.port), "--path", f"{plan.folder}/sockets"]
    sys.argv += ["--timeout", "60000", "--log-level", "warning"]
    server = mosec.Server()
    # 1 ms is the least wait: 0 means 10 ms.
    worker = Batched if plan.batch > 1 else Single
    server.append_worker(worker, num=plan.workers, max_batch_size=plan.batch, max_wait_time=1)
    server.run()
