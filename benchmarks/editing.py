"""Measures how an edit's time grows with the graph, and what a rename adds to the store."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import numpy as np
import onnx
from onnx import TensorProto, helper

from benchmarks.servers import start_ortserve

_SIZES = (10_000, 100_000)
_LAYERS, _WIDTH = 16, 4096
_RENAME = [{"op": "rename", "names": {"x": "renamed"}}]


def _model(nodes: list[onnx.NodeProto], width: int, weights: list[TensorProto]) -> bytes:
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, ["N", width]) for n in ("x", nodes[-1].output[0]))
    graph = helper.make_graph(nodes, "g", [x], [y], weights)
    return bytes(
        helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)]).SerializeToString()
    )


def _chain(size: int, is_residual: bool) -> bytes:
    """In a residual one, every fourth node reads two values."""
    values, nodes = ["x"], []
    for index in range(size):
        operator = ("Tanh", "Neg", "Sigmoid", "Add" if is_residual else "Abs")[index % 4]
        reads = [values[-1], values[-4]] if operator == "Add" else values[-1:]
        values.append(f"v{index}")
        nodes.append(helper.make_node(operator, reads, values[-1:], f"n{index}"))
    return _model(nodes, 4, [])


def _save_heavy(folder: Path) -> Path:
    random, weights, nodes = np.random.default_rng(0), [], []
    with (folder / "weights.bin").open("wb") as file:
        for index in range(_LAYERS):
            tensor = TensorProto(name=f"w{index}", data_type=TensorProto.FLOAT, dims=[_WIDTH, _WIDTH])
            tensor.data_location, offset = TensorProto.EXTERNAL, file.tell()
            length = file.write((random.standard_normal((_WIDTH, _WIDTH), np.float32) / _WIDTH**0.5).tobytes())
            for key, value in (("location", "weights.bin"), ("offset", offset), ("length", length)):
                tensor.external_data.add(key=key, value=str(value))
            weights.append(tensor)
            nodes.append(helper.make_node("MatMul", [f"h{index - 1}" if index else "x", tensor.name], [f"h{index}"]))
    (folder / "heavy.onnx").write_bytes(_model(nodes, _WIDTH, weights))
    return folder / "heavy.onnx"


def _edit_lists(size: int) -> dict[str, list[dict[str, Any]]]:
    removals = [{"op": "remove_node", "node": f"n{index}", "bypass": True} for index in range(1, size, 20)]
    return {"rename the input": _RENAME, "remove every 20th node": removals}


def _seconds(http: httpx.Client, name: str, edits: list[dict[str, Any]]) -> float:
    start = time.perf_counter()
    reply = http.post(f"/models/{name}:1/edit", json={"edits": edits})
    seconds = time.perf_counter() - start
    if reply.status_code != 201 or not reply.json()["comparison"]["outputs"]:
        raise SystemExit(f"the edit of {name} failed, or was not compared: {reply.text[-600:]}")
    return seconds


def _growth(http: httpx.Client, rounds: int) -> None:
    print("| Graph | Edit | 10,000 nodes, s | 100,000 nodes, s | Multiple |\n|---|---|---|---|---|")
    for kind in ("chain", "residual"):
        times: dict[str, list[float]] = {}
        for size in _SIZES:
            name = f"{kind}{size}"
            http.post(f"/models/{name}", content=_chain(size, kind == "residual")).raise_for_status()
            for label, edits in _edit_lists(size).items():
                times.setdefault(label, []).append(median(_seconds(http, name, edits) for _ in range(rounds)))
            http.delete(f"/models/{name}?all=true").raise_for_status()
        for label, (small, large) in times.items():
            print(f"| {kind} | {label} | {small:.1f} | {large:.1f} | {large / small:.1f} |", flush=True)


def _sharing(http: httpx.Client, folder: Path) -> None:
    def stored() -> int:
        return sum(file.stat().st_size for file in (folder / "store").rglob("*") if file.is_file())

    push = ["push", "heavy", str(_save_heavy(folder)), "--url", str(http.base_url)]
    subprocess.run([sys.executable, "-m", "service", *push], check=True, stdout=subprocess.DEVNULL)
    before, seconds = stored(), _seconds(http, "heavy", _RENAME)
    size = (folder / "weights.bin").stat().st_size
    print(f"\nA rename beside {size:,} bytes of weights took {seconds:.1f} s, and stored {stored() - before:,} bytes.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "small.onnx").write_bytes(_chain(4, False))
        with start_ortserve({"model": folder / "small.onnx"}, folder / "store", keyed=False) as server:
            server.first_answer(b'{"inputs": [[1, 2, 3, 4]]}')
            with httpx.Client(base_url=server.url.removesuffix("/predict"), timeout=None, trust_env=False) as http:
                _growth(http, rounds)
                _sharing(http, folder)


if __name__ == "__main__":
    main()
