"""One repository with a model for each thing that a configuration can say."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.models import bare_session, parse
from tests.support.server import Server, refusal
from tests.support.triton import (
    BATCHED,
    ROWS,
    assert_answers_as,
    index,
    infer,
    inferred,
    layer,
    load,
    with_external_weights,
    write,
)

CENTRING = parse("""g (float[N, 4] x) => (float[N, 4] y) <int64[1] axis = {0}> {
    mean = ReduceMean (x, axis) y = Sub (x, mean) }""")
SUMMING = parse(
    "g (float[N, 4] x, float[N, 4] h) => (float[N, 4] y, float[N, 4] hn) { y = Add (x, h) hn = Identity (y) }"
)
SCALAR = parse("g (float x) => (float y) { y = Neg (x) }")
STATE = 'sequence_batching { state [{ input_name: "h" output_name: "hn" data_type: TYPE_FP32 dims: [4] %s }] }'
FULL = """
name: "full"
platform: "onnxruntime_onnx"
max_batch_size: 4
input [ { name: "x" data_type: TYPE_FP32 dims: [ 2, 2 ] reshape { shape: [ 4 ] } } ]
output [
  { name: "y" data_type: TYPE_FP32 dims: [ 3 ] label_filename: "labels.txt" },
  { name: "total" data_type: TYPE_FP32 dims: [ 1 ] reshape: { shape: [ ] } }
]
dynamic_batching { preferred_batch_size: [ 2, 4 ] max_queue_delay_microseconds: 1500 }
instance_group [ { count: 2 kind: KIND_CPU } ]
optimization { graph { level: 1 } }
model_warmup [ { name: "w" inputs { key: "x" value { zero_data: true } } } ]
"""
SERVED = {
    **{f"bare/{number}/model.onnx": layer(number) for number in (2, 10)},
    "bare/007/model.onnx": layer(7),
    "full/config.pbtxt": FULL,
    "full/labels.txt": "\ufeffsetosa\r\nversi color\r\nvirgínica\r\n",
    "full/1/model.onnx": layer(1),
    "all/config.pbtxt": BATCHED + "version_policy { all {} }",
    **{f"all/{number}/model.onnx": layer(number) for number in (3, 7)},
    "all/9/model.onnx": b"cut off",
    "named/config.pbtxt": 'default_model_filename: "net.onnx" version_policy: { specific: { versions: [1, 5] } }',
    "named/1/net.onnx": layer(4),
    "named/1/model.onnx": b"not this",
    "named/2/net.onnx": b"nor this",
    "centring/config.pbtxt": "max_batch_size: 64 dynamic_batching { max_queue_delay_microseconds: 20000 }",
    "centring/1/model.onnx": CENTRING,
    "summing/config.pbtxt": "max_batch_size: 2\n" + STATE % "initial_state { zero_data: true }",
    "summing/1/model.onnx": SUMMING,
    "scalar/config.pbtxt": 'input { name: "x" dims: 1 } output { name: "y" dims: 1 }',
    "scalar/1/model.onnx": SCALAR,
}
# For each model: its configuration, its file, and what the reason must name.
LEFT_OUT = {
    "python": ('backend: "python"', b"", "'1/model.py'"),
    "ensemble": (
        'platform: "ensemble" ensemble_scheduling { step [{ model_name: "a" }] }',
        b"",
        "no input and no output",
    ),
    "syntax": ("# first\nmax_batch_size: many", b"", "2:17"),
    "broken": ("", b"\x08\x07:\xff\xff", "version 1"),
    "renamed": (BATCHED.replace('"x"', '"x1"'), layer(1), "'x1'"),
    "retyped": (BATCHED.replace("FP32", "FP16"), layer(1), "TYPE_FP16"),
    "batch-in-dims": (BATCHED.replace("[ 4 ]", "[ -1, 4 ]"), layer(1), "[-1, -1, 4]"),
    "reshape": ('input { name: "x" dims: [4] reshape { shape: [5] } }', b"", "reshaped"),
    "no-labels": ('output { name: "y" label_filename: "gone.txt" }', b"", "'gone.txt'"),
    "outside": ('output { name: "y" label_filename: "../full/labels.txt" }', b"", "outside"),
    "other-file": ('default_model_filename: "model.plan"', b"", "1/model.plan"),
    "no-version": ("version_policy { specific { versions: 4 } }", b"", "version_policy"),
    "seeded-state": (STATE % 'initial_state { data_file: "h" }', b"", "data_file"),
    "on-gpu": ("instance_group { kind: KIND_GPU }", b"", "KIND_GPU"),
    "two words": ("", b"", "not a model name"),
}


def snapshot(root):
    return {path: path.stat().st_mtime_ns for path in (root, *root.rglob("*"))}


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    root = write(tmp_path_factory.mktemp("repository"), SERVED)
    with_external_weights(layer(5), root / "folder/1/model.onnx", "data/weights.bin")
    for name, (config, model, _) in LEFT_OUT.items():
        write(root / name, {"config.pbtxt": config, "1/model.onnx": model})
    before = snapshot(root)
    environment = {"CUDA_VISIBLE_DEVICES": ""}
    server = Server(tmp_path_factory.mktemp("triton"), "--triton-repository", root, environment=environment)
    yield server
    assert server.stop() == 0
    assert snapshot(root) == before
    assert '"traceback"' not in server.log


def described(server, name):
    return server.http.get(f"/models/{name}").json()


def differences(server, name):
    events = server.events("a model of the Triton repository is served with a difference")
    return " ".join(event["reason"] for event in events if event["model"] == name)


def test_without_a_configuration_the_highest_number_is_served(triton):
    assert_answers_as(triton, "bare", layer(10))
    assert_answers_as(triton, "bare/versions/10", layer(10))
    refusal(infer(triton, "bare/versions/2"), 404, "version_not_found")
    assert "'007'" in differences(triton, "bare")


def test_the_policy_picks_versions_and_a_broken_one_spares_the_rest(triton):
    assert triton.http.get("/v2/models/all").json()["versions"] == ["3", "7"]
    assert_answers_as(triton, "all", layer(7))
    assert_answers_as(triton, "all/versions/3", layer(3))
    assert "version 9" in differences(triton, "all")
    assert index(triton, "named") == [{"name": "named", "version": "1", "state": "READY"}]
    assert "5" in differences(triton, "named")


def test_the_model_may_have_another_name_or_be_a_folder_with_weights(triton):
    assert_answers_as(triton, "named", layer(4))
    assert_answers_as(triton, "folder", layer(5))


def test_the_configuration_becomes_settings(triton):
    wanted = {"max_batch_rows": 4, "max_wait_ms": 1.5, "device": "cpu", "sessions": 2, "batching": "auto"}
    assert wanted.items() <= described(triton, "full")["settings"].items()
    merging = {name: described(triton, name)["batching"]["merging"] for name in ("full", "all", "bare")}
    assert merging == {"full": True, "all": False, "bare": True}


def test_fields_without_an_equivalent_are_named(triton):
    for field in ("dynamic_batching.preferred_batch_size", "model_warmup"):
        assert f"'{field}'" in differences(triton, "full")
        assert f"'{field}'" in " ".join(described(triton, "full")["warnings"])


def test_reshape_applies_both_ways_and_a_large_batch_is_split(triton):
    x = np.random.default_rng(1).normal(size=(9, 4)).astype(np.float32)
    y, total = bare_session(layer(1)).run(None, {"x": x})
    runs = triton.metric("ortserve_batch_rows_count", model="full")
    outputs = inferred(triton, "full", x.reshape(9, 2, 2))
    assert triton.metric("ortserve_batch_rows_count", model="full") - runs == 3
    np.testing.assert_allclose(outputs["y"], y, atol=1e-4)
    np.testing.assert_allclose(outputs["total"], total[:, None], atol=1e-4)
    assert "[-1, 2, 2]" in refusal(infer(triton, "full", x), 422, "invalid_shape")


def test_metadata_and_configuration_show_what_clients_send(triton):
    metadata, config = (triton.http.get(f"/v2/models/full{tail}").json() for tail in ("", "/config"))
    assert [each["shape"] for each in metadata["inputs"] + metadata["outputs"]] == [[-1, 2, 2], [-1, 3], [-1, 1]]
    assert [each["dims"] for each in config["input"] + config["output"]] == [[2, 2], [3], [1]]
    assert (config["max_batch_size"], config["dynamic_batching"]) == (
        4,
        {"preferred_batch_size": [2, 4], "max_queue_delay_microseconds": 1500},
    )


def test_only_the_listed_outputs_are_given(triton):
    assert inferred(triton, "all").keys() == {"y"}
    assert inferred(triton, "bare").keys() == {"y", "total"}


def test_classes_have_their_labels(triton):
    outputs = [{"name": "y", "parameters": {"classification": 3}}]
    classes = inferred(triton, "full", ROWS.reshape(3, 2, 2), outputs=outputs)["y"]
    order = np.argsort(-bare_session(layer(1)).run(["y"], {"x": ROWS})[0])
    expected = np.array(["setosa", "versi color", "virgínica"])[order]
    assert [[each.split(":")[2] for each in row] for row in classes] == expected.tolist()


def test_a_scalar_is_sent_and_shown_as_one_element(triton):
    assert inferred(triton, "scalar", np.float32([2]))["y"].tolist() == [-2]


def test_dynamic_batching_never_merges_rows_that_see_each_other(triton):
    requests = [ROWS * scale for scale in range(1, 17)]
    with ThreadPoolExecutor(8) as callers:
        answers = list(callers.map(lambda x: inferred(triton, "centring", x)["y"], requests))
    session = bare_session(CENTRING)
    np.testing.assert_allclose(answers, [session.run(None, {"x": x})[0] for x in requests], atol=1e-4)
    assert not described(triton, "centring")["batching"]["merging"]


def test_implicit_state_is_kept_between_turns(triton):
    assert [each["name"] for each in triton.http.get("/v2/models/summing").json()["inputs"]] == ["x"]
    inferred(triton, "summing", ROWS[:1], parameters={"sequence_id": 7, "sequence_start": True})
    last = inferred(triton, "summing", ROWS[1:2], parameters={"sequence_id": 7, "sequence_end": True})
    np.testing.assert_allclose(last["y"], ROWS[:1] + ROWS[1:2], atol=1e-6)


@pytest.mark.parametrize("name", LEFT_OUT)
def test_a_model_that_cannot_be_served_is_named_with_the_cause(triton, name):
    cause = LEFT_OUT[name][2]
    (event,) = (each for each in triton.events("a model of the Triton repository is left out") if each["model"] == name)
    assert cause in event["reason"]
    assert index(triton, name) == [{"name": name, "state": "UNAVAILABLE", "reason": event["reason"]}]
    assert index(triton, name, ready=True) == []
    assert triton.http.get(f"/v2/models/{name}/ready").status_code == 404
    assert cause in load(triton, name).json()["error"]
    assert triton.http.get("/readyz").status_code == 200


def test_every_write_is_a_conflict(triton):
    replies = [
        triton.upload("all", layer(1)),
        triton.edit("all"),
        triton.edit("bare", save_as="all"),
        triton.http.patch("/models/all", json={"max_wait_ms": 1}),
        triton.http.patch("/models/all", json={}),
        triton.http.put("/models/all/aliases/live", json={"version": 3}),
        triton.http.delete("/models/all/aliases/live"),
        triton.http.delete("/models/all:3"),
        triton.http.delete("/models/all?all=true"),
        load(triton, "all", {"1/model.onnx": layer(1)}),
        load(triton, "all", config={"max_batch_size": 2}),
    ]
    for reply in replies:
        refusal(reply, 409, "model_read_only")
    assert_answers_as(triton, "all", layer(7))


def test_an_edit_may_be_saved_under_another_name(triton):
    triton.edited("all:3", save_as="copy")
    assert_answers_as(triton, "copy", layer(3))
