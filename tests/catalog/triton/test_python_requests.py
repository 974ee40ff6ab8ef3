"""Triton's sequences, priorities, BYTES and classification, for Python models and ensembles."""

import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.pipelines import chain
from tests.support.protocol import binary_input, infer, outputs_of, tensor
from tests.support.server import Server, refusal, wait_until
from tests.support.triton import write
from tests.transport.grpc.calls import Calls

CODE = """import os, time
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    total = 0

    def execute(self, requests):
        return [self.answer(**{each.name(): each.as_numpy() for each in request.inputs()}) for request in requests]

    def answer(self, x, start=None, h=None):
        %s
        return pb_utils.InferenceResponse([pb_utils.Tensor(*each) for each in outputs.items()])
"""
START = 'control_input { name: "start" control { kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1] } }'
STATE = """state { input_name: "h" output_name: "hn" data_type: TYPE_FP32 dims: 1
    initial_state { name: "first" data_type: TYPE_FP32 dims: 1 data_file: "h" } }"""
IMAGE = b"\x89PNG\xff\x00\xfe\x00"


def ports(datatype, dims=1, more=""):
    port = f"data_type: TYPE_{datatype} dims: {dims}"
    return f'input {{ name: "x" {port} }} output {{ name: "y" {port} {more} }}\n'


def model(name, config, body):
    return {f"{name}/config.pbtxt": f'backend: "python" {config}', f"{name}/1/model.py": CODE % body}


FILES = {
    **model(
        "summing",
        ports("FP32") + f"instance_group {{ count: 2 }} sequence_batching {{ {START} }}",
        "self.total = x + (0 if start[0] else self.total); outputs = {'y': self.total}",
    ),
    **model(
        "stateful",
        ports("FP32") + f"max_batch_size: 4 sequence_batching {{ oldest {{}} {STATE} }}",
        "outputs = {'y': x + h, 'hn': x + h}",
    ),
    "stateful/initial_state/h": struct.pack("<f", 100),
    **model(
        "counting",
        ports("FP32") + "dynamic_batching { priority_levels: 2 default_priority_level: 2 }",
        "while os.path.exists('shut'): time.sleep(0.01)\n        self.total += 1; outputs = {'y': x * self.total}",
    ),
    **model("echo", ports("STRING"), "outputs = {'y': x}"),
    **chain("echoes", "echo", "echo", ports=ports("STRING")),
    **model(
        "scores",
        "max_batch_size: 2 "
        + ports("FP32", 2, 'label_filename: "labels"')
        + 'output { name: "a" data_type: TYPE_FP32 dims: 2 }',
        "outputs = {'y': x, 'a': x}",
    ),
    "scores/labels": "cat\ndog\n",
    **chain("scoring", "scores", ports="max_batch_size: 2 " + ports("FP32", 2)),
}


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    root = write(tmp_path_factory.mktemp("repository"), FILES)
    server = Server(tmp_path_factory.mktemp("triton"), "--triton-repository", root, grpc_port=0)
    yield server
    assert server.stop() == 0
    assert '"traceback"' not in server.log


def y_of(server, name, x, **parameters):
    return outputs_of(infer(server, name, tensor("x", "FP32", x), parameters=parameters))["y"]["data"]


def test_each_direct_sequence_has_an_instance_to_itself(triton):
    assert [y_of(triton, "summing", [n], sequence_id=n, sequence_start=True) for n in (1, 20)] == [[1], [20]]
    assert [y_of(triton, "summing", [n], sequence_id=n) for n in (20, 1)] == [[40], [2]]
    # No slot is free, so this waits until the sequence that has been idle longest has expired.
    assert y_of(triton, "summing", [5], sequence_id=3, sequence_start=True) == [5]
    assert y_of(triton, "summing", [5], sequence_id=3, sequence_end=True) == [10]
    refusal(
        infer(triton, "summing", tensor("x", "FP32", [1]), parameters={"sequence_id": 20}), 409, "sequence_not_found"
    )


def test_the_server_keeps_a_python_models_state(triton):
    for start, total in ((True, 101), (False, 102)):
        for identity in range(1, 7):
            assert y_of(triton, "stateful", [[1]], sequence_id=identity, sequence_start=start) == [total]


def test_a_request_outside_any_sequence_never_reaches_a_slot(triton):
    reply = infer(triton, "summing", tensor("x", "FP32", [1]), tensor("start", "INT32", [1]))
    assert "sequence" in refusal(reply, 422, "invalid_request")


def test_an_urgent_request_overtakes(triton):
    (gate := triton.store.parent / "shut").touch()
    with ThreadPoolExecutor(3) as callers:
        try:
            replies = []
            for waiting, priority in enumerate((0, 0, 1)):
                replies.append(callers.submit(y_of, triton, "counting", [1], priority=priority))
                wait_until(lambda: arrived(triton) == waiting + 1, "the request to arrive")  # noqa: B023
        finally:
            gate.unlink()
    assert [reply.result() for reply in replies] == [[1], [3], [2]]


def arrived(server):
    """Those that wait, and those that have left the queue."""
    (statistics,) = server.http.get("/v2/models/counting/stats").json()["model_stats"]
    waiting = server.metric("nv_inference_pending_request_count", model="counting")
    return waiting + statistics["inference_stats"]["queue"]["count"]


@pytest.mark.parametrize("name", ["echo", "echoes"])
def test_bytes_that_are_not_utf8_pass_unchanged(triton, name):
    raw = struct.pack("<I", len(IMAGE)) + IMAGE
    reply = infer(
        triton, name, binary_input("x", "BYTES", [1], len(raw)), data=raw, parameters={"binary_data_output": True}
    )
    assert outputs_of(reply)["y"]["raw"] == raw
    x = {"name": "x", "datatype": "BYTES", "shape": [1]}
    with Calls(triton) as calls:
        for fields in (
            {"inputs": [x], "raw_input_contents": [raw]},
            {"inputs": [x | {"contents": {"bytes_contents": [IMAGE]}}]},
        ):
            assert calls.call("ModelInfer", model_name=name, **fields).raw_output_contents == [raw]


@pytest.mark.parametrize("name", ["scores", "scoring"])
def test_their_outputs_can_be_classified(triton, name):
    best = [{"name": "y", "parameters": {"classification": 1}}]
    output = outputs_of(infer(triton, name, tensor("x", "FP32", [[1, 2], [5, 3]]), outputs=best))["y"]
    assert (output["shape"], output["data"]) == ([2, 1], ["2.000000:1:dog", "5.000000:0:cat"])
    assert "max_batch_size" in refusal(infer(triton, name, tensor("x", "FP32", [[1, 2]] * 3)), 422, "invalid_shape")


def test_outputs_come_in_the_order_of_the_response(triton):
    assert list(outputs_of(infer(triton, "scores", tensor("x", "FP32", [[1, 2]])))) == ["y", "a"]
