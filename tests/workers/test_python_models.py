"""A Python model's process, through a worker's death and a drain."""

import os
import signal

from tests.support.server import PATIENCE_SECONDS, is_running, wait_until
from tests.transport.grpc.calls import Calls, request_for, values_of

CONFIG = """
backend: "python"
input { name: "x" data_type: TYPE_FP32 dims: 1 }
output { name: "y" data_type: TYPE_FP32 dims: 1 }
"""
# It returns its process id. For an input of 1, it first waits for a signal from the test.
MODEL = """
import os, signal, time
import numpy as np
import triton_python_backend_utils as utils

class TritonPythonModel:
    def execute(self, requests):
        if utils.get_input_tensor_by_name(requests[0], "x").as_numpy()[0]:
            signalled = []
            signal.signal(signal.SIGUSR1, lambda *_: signalled.append(True))
            utils.Logger.log_info("is waiting")
            while not signalled:
                time.sleep(0.01)
        return [utils.InferenceResponse([utils.Tensor("y", np.float32([os.getpid()]))])]
"""


def test_it_ends_with_its_worker_and_a_drain_waits_for_its_answer(start_server, tmp_path):
    (version := tmp_path / "models" / "m" / "1").mkdir(parents=True)
    (version.parent / "config.pbtxt").write_text(CONFIG)
    (version / "model.py").write_text(MODEL)
    server = start_server(grpc_port=0, triton_repository=tmp_path / "models")
    with Calls(server) as calls:
        (first,) = map(int, calls.infer(request_for("m", [0])))
    os.kill(server.worker_pid, signal.SIGKILL)
    wait_until(lambda: len(server.events("worker ready")) == 2 and not is_running(first), "both to be replaced")
    with Calls(server) as calls:
        (second,) = map(int, calls.infer(request_for("m", [0])))
        call = calls.method("ModelInfer").future(request_for("m", [1]))
        wait_until(lambda: "is waiting" in server.log, "the model to run")
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.events("draining"), "the server to drain")
        os.kill(second, signal.SIGUSR1)
        assert values_of(call.result()) == [second]
    assert server.process.wait(PATIENCE_SECONDS) == 0
    wait_until(lambda: not is_running(second), "the model's process to end")
