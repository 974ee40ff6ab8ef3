"""Each limit refuses, and leaves the server whole and small."""

import io
import re
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from service.codecs.npy import NPY, NPZ
from service.core.errors import Unavailable
from service.inference.in_flight import InFlightBytes
from tests.support.models import adding, onnx_text, parse
from tests.support.server import Server, refusal, wait_until
from tests.support.wire import Wire, head, post

pytestmark = pytest.mark.fresh_interpreter

FILLING = "g (int64[K] shape) => (float[] y) { y = ConstantOfShape <value = float[1] {1}> (shape) }"
SUMMING = """g (int64[1] n) => (float y) {
    ones = ConstantOfShape <value = float[1] {1}> (n) y = ReduceMax <keepdims = 0> (ones) }"""
FLOATS_IN_MB = 2**18


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    limits = {"max_body_mb": 8, "max_upload_mb": 40, "max_output_mb": 1, "max_run_memory_mb": 64, "max_queued_mb": 8}
    server = Server(tmp_path_factory.mktemp("small"), device="cpu", **limits)
    server.publish("add", adding(1), max_batch_rows=50_000)
    server.publish("sum", onnx_text(SUMMING))
    server.publish("fill", onnx_text(FILLING))
    yield server
    assert server.outputs("add", [1]) == {"y": [2]}
    (peak_kb,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.worker_pid}/status").read_text())
    server.stop()
    assert int(peak_kb) < 600 * 1024
    assert '"traceback"' not in server.log


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def send(server, model, body, media_type):
    return server.http.post("/predict", params={"model": model}, content=body, headers={"Content-Type": media_type})


@pytest.mark.parametrize("target", ["/predict", "/models/new", "/models/add/edit", "/models/add/run", "/compare"])
def test_a_declared_length_is_refused_before_the_body(small, target):
    with Wire(small) as wire:
        wire.send(head(target, f"Content-Length: {2**40}"))
        assert wire.refusal() == (413, "body_too_large")


@pytest.mark.parametrize("target", ["/predict", "/models/new"])
def test_a_chunked_body_is_refused_at_its_limit(small, target):
    refusal(small.http.post(target, content=(bytes(2**20) for _ in range(41))), 413, "body_too_large")


@pytest.mark.parametrize(
    "start",
    [
        b"GET /",
        b"GET / HTTP/1.1\r\nX: ",
        head("/predict", "Transfer-Encoding: chunked") + b"1\r\n{\r\n0\r\nTrailer: ",
    ],
)
def test_an_endless_head_or_trailer_is_cut_off(small, start):
    with Wire(small) as wire:
        wire.send(start)
        with pytest.raises(ConnectionError):
            wire.send(b"a" * 2**26)


def test_the_limit_on_headers_does_not_count_the_body_or_earlier_requests(small):
    body = b'{"inputs": [1]' + b" " * 100_000 + b"}"
    with Wire(small) as wire:
        wire.send(post("/predict?model=add", body, "X: " + "a" * 60_000) * 2)
        assert [wire.answer(), wire.answer()] == [[2], [2]]
        wire.send(head("/healthz", "X: " + "a" * 66_000, method="GET"))
        assert wire.refusal() == (413, "headers_too_large")


def test_an_npz_is_judged_by_what_it_expands_to(small):
    buffer = io.BytesIO()
    np.savez_compressed(buffer, x=np.zeros(9 * FLOATS_IN_MB, np.float32))
    assert "expands" in refusal(send(small, "add", buffer.getvalue(), NPZ), 413, "body_too_large")
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for number in range(70_000):
            archive.writestr(str(number), b"")
    assert "arrays" in refusal(send(small, "add", buffer.getvalue(), NPZ), 413, "body_too_large")


def test_json_is_judged_by_what_it_takes_once_parsed(small):
    body = b'{"inputs": [' + b"[]," * 2_500_000 + b"[]]}"
    assert "once parsed" in refusal(send(small, "add", body, "application/json"), 413, "body_too_large")


def test_a_few_bytes_cannot_make_a_model_allocate_gigabytes(small):
    for megabytes in (100, 4000, 10**9):
        assert "max_run_memory_mb" in refusal(small.predict("sum", [megabytes * FLOATS_IN_MB]), 413, "run_too_large")


def test_what_earlier_runs_left_in_the_arena_does_not_count_against_a_run(small):
    for megabytes in (3, 7, 15, 30, 60, 1):
        assert small.outputs("sum", [megabytes * FLOATS_IN_MB]) == {"y": 1}


def test_weights_do_not_use_up_the_cap_nor_turn_it_off(start_server, tmp_path):
    model = parse("""g (int64[1] n, float[1,2048] x) => (float y, float[1,2048] z) {
        ones = ConstantOfShape <value = float[1] {1}> (n) y = ReduceMax <keepdims = 0> (ones) z = MatMul (x, w) }""")
    model.graph.initializer.append(numpy_helper.from_array(np.ones((2048, 2048), np.float32), "w"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    server = start_server("m.onnx", max_run_memory_mb=8, device="cpu")
    assert server.outputs("m", {"n": [7 * FLOATS_IN_MB], "x": [1] * 2048})["y"] == 1
    refusal(server.predict("m", {"n": [100 * FLOATS_IN_MB], "x": [1] * 2048}), 413, "run_too_large")


@pytest.mark.parametrize("shape", [[FLOATS_IN_MB + 1], [2**40, 0], [FLOATS_IN_MB // 2, 1, 1, 1]])
def test_outputs_are_limited_with_the_brackets_that_json_would_need(small, shape):
    assert "max_output_mb" in refusal(small.predict("fill", shape), 413, "output_too_large")


def test_the_pieces_of_a_split_request_add_up_to_the_limit(small):
    assert send(small, "add", npy(np.zeros(FLOATS_IN_MB, np.float32)), NPY).json()["outputs"]["y"] == [1] * FLOATS_IN_MB
    before = small.metric("ortserve_batch_rows_sum", model="add")
    refusal(send(small, "add", npy(np.zeros(7 * FLOATS_IN_MB, np.float32)), NPY), 413, "output_too_large")
    assert small.metric("ortserve_batch_rows_sum", model="add") - before < 7 * FLOATS_IN_MB


@pytest.mark.parametrize("target", ["/predict", "/models/add/run"])
def test_arriving_bodies_fill_the_in_flight_for_large_requests_only_and_give_it_back(small, target):
    def status():
        return send(small, "sum", b'{"inputs": [1]' + b" " * 2**21 + b"}", "application/json").status_code

    with ExitStack() as stack:
        wires = [stack.enter_context(Wire(small)) for _ in range(2)]
        for wire in wires:
            wire.send(head(target, f"Content-Length: {3 * 2**20 + 1}"))
        assert status() == 200
        for wire in wires:
            wire.send(bytes(3 * 2**20))
        # Each try sends only a head, and so cannot take the room of the bodies that are still being read.
        wait_until(lambda: _is_refused_unread(small), "the allowance to fill")
        assert small.outputs("add", [1]) == {"y": [2]}
    wait_until(lambda: status() == 200, "the allowance to be given back")


def _is_refused_unread(server):
    with Wire(server) as wire:
        wire.send(head("/predict", f"Content-Length: {2**21}", "Expect: 100-continue"))
        return wire.socket.recv(12) == b"HTTP/1.1 503"


def test_an_idle_server_takes_a_request_of_any_size():
    in_flight = InFlightBytes(2**20)
    in_flight.resize(0, 1000)
    held = in_flight.resize(0, 2**30)
    with pytest.raises(Unavailable, match="max_queued_mb"):
        in_flight.resize(0, 1000)
    in_flight.resize(held, 0)
    assert in_flight.used == 1000


def doubling_functions(levels):
    functions = ['<domain: "f", opset_import: ["" : 21]> f0 (a) => (b) { b = Neg (a) }']
    functions += [
        f'<domain: "f", opset_import: ["f" : 1]> f{n + 1} (a) => (b) {{ c = f.f{n} (a) b = f.f{n} (c) }}'
        for n in range(levels)
    ]
    graph = f"g (float[N] x) => (float[N] y) {{ y = f.f{levels} (x) }}"
    return "\n".join(['<ir_version: 10, opset_import: ["" : 21, "f" : 1]>', graph, *functions])


def nested_ifs(levels):
    nodes = "y0 = Neg (x)"
    for n in range(levels):
        branches = f"then_branch = t () => (float[N] y{n}) {{ {nodes} }}, else_branch = e () => (float[N] e{n})"
        nodes = f"y{n + 1} = If (c) <{branches} {{ e{n} = Abs (x) }}>"
    return onnx_text(f"g (float[N] x, bool c) => (float[N] y{levels}) {{ {nodes} }}")


def test_a_graph_is_limited_in_nodes_and_in_nesting(small):
    flat = parse("g (float[N] x) => (float[N] y) { y = Neg (x) }")
    flat.graph.MergeFromString(b"\x0a\x00" * 1_000_000)
    for model, words in ((flat, "nodes"), (doubling_functions(40), "nodes"), (nested_ifs(25), "nests")):
        assert words in refusal(small.upload("large", model), 413, "graph_too_large")
    small.publish("nested", nested_ifs(24))
    assert small.outputs("nested", {"x": [1], "c": True}) == {"y24": [-1]}


def test_settings_cannot_ask_for_a_host_full_of_threads(small):
    reply = small.http.patch("/models/add", json={"sessions": 33, "threads": 32})
    assert "1024" in refusal(reply, 422, "invalid_setting")


def test_names_from_callers_make_no_series(small):
    def series_after(word):
        for ref in (word, f"add:{word}", f"add:{len(word) + 100}"):
            assert small.predict(ref, [1]).status_code == small.http.get(f"/models/{ref}").status_code == 404
        small.predict("add", {word: [1]}, outputs=[word])
        small.predict("add", [1], sequence={"id": word})
        small.http.get(f"/{word}")
        return {line.rpartition(" ")[0] for line in small.http.get("/metrics").text.splitlines()}

    assert series_after("first") == series_after("another")


def test_requests_that_each_fit_the_memory_of_runs_are_not_refused_for_coming_together(start_server):
    server = start_server(max_run_memory_mb=64)
    graph = "{ a = ConstantOfShape <value = float[1] {1}> (s) b = MatMul (a, a) y = ReduceMax <keepdims = 0> (b) }"
    server.publish("m", onnx_text(f"g (int64[2] s) => (float y) {graph}"))
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda _: server.outputs("m", [2200, 2200]), range(4))) == [{"y": 2200}] * 4
