"""Python models in a real server: their calls to other models, their sequences, and their lives."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.models.python.hosting import PORTS, write_model
from tests.support.models import bare_session
from tests.support.server import Server, is_running, wait_until
from tests.support.triton import BATCHED, ROWS, index, infer, inferred, layer, load, unload, write

MATRIX = PORTS.replace("[-1]", "[-1, -1]")
# Calls the model that the request's id names.
CALLING = """
    async def execute(self, requests):
        import asyncio
        (request,) = requests
        name = request.request_id()
        call = pb.InferenceRequest(model_name=name, inputs=request.inputs(), requested_output_names=[], request_id=name)
        first = call.exec()
        if first.has_error():
            return [report([first.error().message(), pb.is_model_ready(name)])]
        others = await asyncio.gather(*(call.async_exec() for _ in range(70)))
        return [reply([pb.get_output_tensor_by_name(each, "y").as_numpy() for each in (first, *others)])]
"""
WARMING = """
    def initialize(self, args):
        inputs = [pb.Tensor("x", np.ones((1, 4), np.float32))]
        self.response = pb.InferenceRequest(model_name="layer", inputs=inputs, requested_output_names=["y"]).exec()
        assert not self.response.has_error(), self.response.error().message()

    def answer(self, request):
        return self.response
"""
LIVING = """
    def initialize(self, args):
        self.folder = args["model_repository"] + "/../.."

    def answer(self, request):
        exec(request.request_id())
        return pb.InferenceResponse([pb.Tensor(name, np.array([os.getpid()])) for name in ("y", "a")])

    def finalize(self):
        open(f"{self.folder}/finalized-{os.getpid()}", "w").close()
"""
LIVING_PORTS = MATRIX + "".join(f'output {{ name: "{name}" data_type: TYPE_FP32 dims: 1 }}' for name in "ab")
LIVING_PORTS += 'input { name: "optional" data_type: TYPE_FP32 dims: 1 optional: true }'
# Keeps a sum for each place in the batch, as models for the `direct` strategy may.
SUMMING = """
    sums = {}

    def execute(self, requests):
        responses = []
        for place, request in enumerate(requests):
            start, ready = (pb.get_input_tensor_by_name(request, name).as_numpy().item() for name in ("S", "R"))
            exec(request.request_id())
            if ready:
                self.sums[place] = x_of(request) + (0 if start else self.sums[place])
            responses.append(reply(self.sums.get(place, 0)))
        return responses
"""
SEQUENCES = """max_batch_size: 2 instance_group { count: 2 }
sequence_batching {
  max_sequence_idle_microseconds: 60000000
  control_input { name: "S" control { kind: CONTROL_SEQUENCE_START fp32_false_true: [0, 1] } }
  control_input { name: "R" control { kind: CONTROL_SEQUENCE_READY int32_false_true: [0, 1] } }
}"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("python")


@pytest.fixture(scope="module")
def server(folder):
    root = write(folder / "models", {"layer/1/model.onnx": layer(1), "layer/config.pbtxt": BATCHED})
    write_model(root, "calling", CALLING, MATRIX)
    write_model(root, "a_warming", WARMING, MATRIX)
    write_model(root, "living", LIVING, LIVING_PORTS)
    write_model(root, "summing", SUMMING, PORTS + SEQUENCES)
    write_model(root, "lacking", "import absent_package", MATRIX)
    server = Server(folder, "--triton-repository", root)
    yield server
    server.stop()


def test_a_model_calls_another_and_is_counted_there(server):
    before = server.metric("ortserve_requests_total", model="layer", status=200)
    expected = bare_session(layer(1)).run(["y"], {"x": ROWS})[0]
    np.testing.assert_allclose(inferred(server, "calling", id="layer")["y"], [expected] * 71, rtol=1e-4, atol=1e-4)
    assert server.metric("ortserve_requests_total", model="layer", status=200) == before + 71


def test_initialize_may_call_a_model_that_loads_after_it(server):
    expected = bare_session(layer(1)).run(["y"], {"x": np.ones((1, 4), np.float32)})[0]
    np.testing.assert_allclose(inferred(server, "a_warming")["y"], expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "x", "said", "is_ready"),
    [
        ("absent", ROWS, "'absent'", False),
        ("../layer", ROWS, "../layer", False),
        ("layer", ROWS[:, :2], "shape", True),
        ("calling", ROWS, "all its instances wait", True),
    ],
)
def test_a_failed_call_comes_back_as_an_error_in_the_response(server, name, x, said, is_ready):
    message, seen = json.loads(inferred(server, "calling", x, id=name)["y"].item())
    assert (said in message, seen) == (True, is_ready), message


def test_a_missing_package_is_named_in_the_index(server):
    (entry,) = index(server, "lacking")
    assert (entry["state"], "imports 'absent_package'" in entry["reason"]) == ("UNAVAILABLE", True)


def test_outputs_come_in_the_models_order_without_those_that_it_left_out(server):
    assert list(inferred(server, "living")) == ["y", "a"]
    assert server.outputs("living", {"x": [[1]], "optional": None})["b"] is None


def test_a_crash_is_counted_and_the_server_goes_on(server):
    assert infer(server, "living", id="os._exit(1)").status_code == 503
    assert infer(server, "living").status_code == 200
    assert server.metric("ortserve_python_restarts_total", model="living", reason="crashed") == 1


def test_a_reload_and_an_unload_finalize_the_process(server, folder):
    for change in (load, unload):
        process = inferred(server, "living")["y"].item()
        assert infer(server, "living", id="1 / 0").status_code == 422
        write_model(folder / "models", "living", f"{LIVING}\n    # {process}", LIVING_PORTS)
        assert change(server, "living").status_code == 200
        wait_until(lambda process=process: not is_running(process), "the process to end")
        assert (folder / f"finalized-{process}").exists()
    load(server, "living")


def test_a_shutdown_finalizes_the_process(start_server, tmp_path):
    server = start_server("--triton-repository", write_model(tmp_path / "models", "living", LIVING, MATRIX).parent)
    process = inferred(server, "living")["y"].item()
    server.stop()
    assert ((tmp_path / f"finalized-{process}").exists(), is_running(process)) == (True, False)


def turn(server, sequence, value, code="", **flags):
    x = np.full((1, 1), value, np.float32)
    return infer(server, "summing", x, id=code, parameters={"sequence_id": sequence, **flags})


def test_each_sequence_keeps_its_process_and_its_place(server):
    def total(sequence):
        turn(server, sequence, 0, sequence_start=True)
        replies = [turn(server, sequence, sequence, sequence_end=step == 9) for step in range(10)]
        return replies[-1].json()["outputs"][0]["data"]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(total, range(1, 7))) == [[10 * sequence] for sequence in range(1, 7)]


def test_a_sequence_does_not_go_on_in_a_new_process(server):
    assert turn(server, 9, 1, sequence_start=True).status_code == 200
    assert turn(server, 9, 1, "os._exit(1)").status_code == 503
    assert turn(server, 9, 1).status_code == 409
    assert turn(server, 9, 5, sequence_start=True, sequence_end=True).json()["outputs"][0]["data"] == [5]
