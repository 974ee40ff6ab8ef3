import io
import json
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from service.schemas.jobs.job import JOB_FILE
from tests.support import minilm
from tests.support.models import adding, bare_session, onnx_text, parse
from tests.support.networks import BODIES, old_digits_network, save_two_layers
from tests.support.server import refusal, wait_until

RENAME = {"op": "rename", "names": {"x": "pixels"}}


def npz(**arrays):
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def publish_files(server, name, model, samples=None):
    parts = [("model", model.read_bytes())]
    parts += [("data", (file.name, file.read_bytes())) for file in model.parent.glob("*.bin")]
    reply = server.http.post(f"/models/{name}", files=parts + ([("samples", npz(**samples))] if samples else []))
    assert reply.status_code == 201, reply.text


def blobs(server):
    return {file.name: file.stat().st_size for file in (server.store / "blobs").iterdir()}


def test_a_model_from_nothing(server):
    server.publish("sum", onnx_text("g (float[N] X1, float[N] X2) => (float[N] Y) { Y = Add (X1, X2) }"))
    fragment = onnx_text("f () => (float[N] Z) { Z = Identity (Y) }", opset=13)
    version = server.edited("sum", {"op": "apply_fragment", "fragment": fragment}, activate=True)
    assert [output["name"] for output in version["outputs"]] == ["Z"]
    assert server.outputs("sum", {"X1": [2], "X2": [3]}) == {"Z": [5]}
    assert version["diff"]["outputs"] == {"added": ["Z"], "removed": ["Y"], "changed": []}
    assert version["diff"]["nodes"] == {"added": ["Identity_Z"], "removed": [], "changed": []}
    assert version["comparison"]["ok"] is None
    assert "drops the output 'Y'" in version["warnings"][0]


def test_an_edit_is_a_new_version_that_is_not_live_and_outlasts_a_restart(start_server):
    server = start_server()
    server.publish("m", adding(1), batching="off", max_batch_rows=7)
    change = {"op": "set_initializer", "name": "k", "value": 3.5}
    reply = server.edit("m", RENAME, change)
    version = reply.json()
    assert (reply.status_code, reply.headers["location"]) == (201, "/models/m:2")
    assert (version["parent"], version["edits"], version["aliases"]) == (
        "m:1",
        [RENAME, change],
        {"live": {"version": 1}},
    )
    assert (version["settings"]["batching"], version["settings"]["max_batch_rows"]) == ("off", 7)
    assert version["diff"]["weights"]["changed"] == ["k"]
    assert version["diff"]["inputs"] == {"added": ["pixels"], "removed": ["x"], "changed": []}
    assert version["comparison"]["ok"] is False
    assert version["comparison"]["outputs"]["y"]["max_abs_diff"] == pytest.approx(2.5, abs=1e-5)
    server.stop()
    server = start_server()
    assert server.outputs("m", {"x": [1]}) == {"y": [2]}
    assert server.outputs("m:2", {"pixels": [1]}) == {"y": [4.5]}
    assert server.http.get("/models/m:2").json()["edits"] == [RENAME, change]


def test_equal_graphs_are_new_versions_with_equal_bytes(server):
    server.publish("equal", adding(1))
    back = {"op": "rename", "names": {"pixels": "x"}}
    versions = [server.edited("equal"), server.edited("equal:2"), server.edited("equal", RENAME, back)]
    assert [version["version"] for version in versions] == [2, 3, 4]
    assert len({server.http.get(f"/models/equal:{number}/file").content for number in (2, 3, 4)}) == 1


def test_save_as_makes_a_live_first_version_and_a_stored_model_is_a_fragment(server):
    server.publish("base", adding(1))
    server.publish("addend", adding(10))
    version = server.edited("base", {"op": "apply_fragment", "fragment": {"ref": "addend:1"}}, save_as="joined")
    assert (version["name"], version["version"], version["parent"]) == ("joined", 1, "base:1")
    assert server.outputs("joined", [1]) == {"y": [12]}
    assert server.http.get("/models/base").json()["versions"] == [1]
    missing = server.edit("base", RENAME, {"op": "apply_fragment", "fragment": {"ref": "addend:9"}})
    assert refusal(missing, 404, "version_not_found").startswith("edit 1 (apply_fragment)")


def test_a_dry_run_or_a_failure_stores_nothing(start_server):
    server = start_server()
    server.publish("m", adding(1))
    before = blobs(server)
    reply = server.edit("m", RENAME, dry_run=True, activate=True)
    trial = reply.json()
    assert (reply.status_code, trial["version"], trial["versions"]) == (200, None, [1])
    assert (trial["inputs"][0]["name"], trial["batching"]["mergeable"], trial["comparison"]["ok"]) == (
        "pixels",
        True,
        True,
    )
    assert server.edit("m", dry_run=True, save_as="other").json()["versions"] == []
    for edit, words in [
        ({"op": "remove_node", "node": "Add_y"}, "'y' is dangling"),
        ({"op": "replace_input", "node": "Add_y", "index": 0, "value": "y"}, "cycle"),
        ({"op": "set_initializer", "name": "k", "value": "text", "dtype": "string"}, "onnxruntime cannot load"),
    ]:
        message = refusal(server.edit("m", RENAME, edit), 422, "invalid_edit")
        assert message.startswith(f"edit 1 ({edit['op']})")
        assert words in message
    assert blobs(server) == before
    assert list((server.store / "staging").iterdir()) == []
    assert [model["versions"] for model in server.http.get("/models").json()["models"]] == [[1]]
    assert server.edited("m")["version"] == 2


@pytest.mark.parametrize(
    ("body", "status", "code", "words"),
    [
        ("", 400, "invalid_json", "empty"),
        ("[]", 422, "invalid_request", '{"edits"'),
        ("{}", 422, "invalid_request", "`edits` is missing"),
        ('{"op": "optimize"}', 422, "invalid_request", "go in a list"),
        ('{"edits": [], "dryrun": true}', 422, "invalid_request", "did you mean 'dry_run'"),
        ('{"edits": [], "activate": "false"}', 422, "invalid_request", "true or false"),
        ('{"edits": [], "save_as": "a/b"}', 422, "invalid_name", "'a/b'"),
        ('{"edits": [{"op": "optimize"}, {"op": "optimise"}]}', 422, "invalid_edit", "edit 1: there is no op"),
        ('{"edits": ["optimize"]}', 422, "invalid_edit", "edit 0: it has no `op`"),
        ('{"edits": [{"op": "rename"}]}', 422, "invalid_edit", "`names` is missing"),
        ('{"edits": [{"op": "rename", "names": {"x": "\\ud800"}}]}', 422, "invalid_edit", "surrogate"),
        ('{"edits": [{"op": "quantize", "tolerance": -1}]}', 422, "invalid_edit", "`tolerance`"),
        ('{"edits": [{"op": "set_input_shapes", "shapes": {"x": [1], "x": [2]}}]}', 422, "invalid_request", "twice"),
        (
            '{"edits": [{"op": "set_initializer", "name": "k", "value": %s}]}' % ("[" * 99 + "]" * 99),
            422,
            "invalid_edit",
            "nested",
        ),
        (json.dumps({"edits": [{"op": "optimize"}] * 10_001}), 413, "too_many_edits", "10000"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_wrong_request(server, body, status, code, words):
    server.upload("asked", adding(1))
    assert words in refusal(server.http.post("/models/asked/edit", content=body), status, code)


def test_an_option_in_the_query_is_not_passed_over(server):
    server.upload("asked", adding(1))
    reply = server.http.post("/models/asked/edit?dry_run=true", json={"edits": []})
    assert "in the body" in refusal(reply, 422, "invalid_request")
    refusal(server.edit("nobody"), 404, "model_not_found")


def test_keys_and_read_only(start_server):
    server = start_server(admin_key="secret")
    server.http.headers["Authorization"] = "Bearer secret"
    server.publish("m", adding(1))
    change = {"op": "set_initializer", "name": "k", "value": float("nan")}
    assert server.edited("m", change)["edits"] == [change | {"value": "NaN"}]
    del server.http.headers["Authorization"]
    assert server.http.get("/models/m:2").json()["edits"] == [{"op": "set_initializer"}]
    assert server.outputs("m:2", [1]) == {"y": ["NaN"]}
    reader = start_server("--read-only")
    refusal(reader.edit("m"), 403, "read_only")
    assert reader.edit("m", dry_run=True).status_code == reader.http.get("/models/m/graph").status_code == 200


@pytest.mark.fresh_interpreter
def test_an_edit_past_its_time_is_refused_and_the_server_goes_on(start_server):
    start_server().publish("m", adding(1))
    server = start_server(admission_timeout_s=0.01)
    assert "admission_timeout_s" in refusal(server.edit("m", {"op": "optimize"}), 422, "admission_limit")
    assert server.outputs("m", [1]) == {"y": [2]}


def test_an_old_convolutional_export_is_kept_and_freed(server):
    model, images = old_digits_network(), np.random.default_rng(1).random((5, 1, 1, 28, 28), np.float32)
    expected = np.concatenate([bare_session(model).run(None, {"image": image})[0] for image in images])
    assert not server.publish("digits", model)["batching"]["mergeable"]
    same, freed = server.edited("digits"), server.edited("digits", {"op": "dynamic_batch"}, {"op": "optimize"})
    assert not any(names for changes in same["diff"].values() for names in changes.values())
    assert (freed["batching"]["mergeable"], freed["outputs"][0]["shape"]) == (True, ["N", 10])
    for version in (same, freed):
        assert version["comparison"]["ok"]
        found = server.outputs(f"digits:{version['version']}", images[:, 0].tolist())["logits"]
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_an_empty_edit_of_minilm(start_server):
    server, file = start_server(), minilm.download("onnx/model.onnx")
    server.publish("minilm", onnx.load(file))
    version, session = server.edited("minilm", activate=True), bare_session(onnx.load(file))
    assert version["batching"]["mergeable"]
    assert version["comparison"]["outputs"]["last_hidden_state"]["max_abs_diff"] < 1e-4
    for feeds in minilm.encoded_sentences()[::4]:
        found = server.outputs("minilm", {name: value.tolist() for name, value in feeds.items()})
        np.testing.assert_allclose(found["last_hidden_state"], session.run(None, feeds)[0], atol=1e-4)


def test_external_weights_are_shared_and_outlive_their_parent(start_server, tmp_path):
    server, (file, weights) = start_server(), save_two_layers(tmp_path / "m", width=256)
    publish_files(server, "m", file)
    before = blobs(server)
    server.edited("m", RENAME, {"op": "rename", "names": {"first": "one"}}, activate=True)
    assert sum(size for name, size in blobs(server).items() if name not in before) < 10_000
    assert server.http.delete("/models/m:1").status_code == 200
    wait_until(lambda: before.keys() - blobs(server).keys(), "the parent's own files to go")

    x = np.ones((1, 256), np.float32)
    expected = x @ weights["first"] @ weights["second"]
    np.testing.assert_allclose(server.outputs("m", {"pixels": x.tolist()})["y"], expected, atol=1e-4)
    zipfile.ZipFile(io.BytesIO(server.http.get("/models/m/file").content)).extractall(tmp_path / "pulled")
    assert sorted(each.name for each in (tmp_path / "pulled").iterdir()) == ["model.onnx", "weights.bin"]
    np.testing.assert_allclose(
        bare_session(tmp_path / "pulled/model.onnx").run(None, {"pixels": x})[0], expected, atol=1e-4
    )
    assert server.http.get("/models/m/graph?optimized=true").json()["op_counts"] == {"MatMul": 2}


def test_two_models_whose_weights_files_share_a_name_are_joined(server, tmp_path):
    x = expected = np.ones((1, 64), np.float32)
    for seed, name in enumerate(("front", "back")):
        file, weights = save_two_layers(tmp_path / name, seed=seed)
        publish_files(server, name, file)
        expected = expected @ weights["first"] @ weights["second"]
    server.edited("front", {"op": "apply_fragment", "fragment": {"ref": "back"}}, activate=True)
    np.testing.assert_allclose(server.outputs("front", x.tolist())["y"], expected, atol=1e-4)


def test_samples_follow_a_rename_and_set_the_error_of_an_approximation(server, tmp_path):
    file, weights = save_two_layers(tmp_path)
    x = np.random.default_rng(2).normal(size=(32, 64)).astype(np.float32)
    publish_files(server, "rough", file, {"x": x})
    server.edited("rough", RENAME, activate=True)
    for op in ("to_float16", "quantize"):
        version = server.edited("rough", {"op": op, "tolerance": 0.5})
        found = server.outputs(f"rough:{version['version']}", {"pixels": x.tolist()})["y"]
        error = np.abs(found - x @ weights["first"] @ weights["second"]).max()
        assert (version["comparison"]["inputs"], version["batching"]["mergeable"]) == ("samples", True)
        assert version["comparison"]["outputs"]["y"]["max_abs_diff"] == pytest.approx(error, rel=0.05)
        assert "edit 0" in refusal(server.edit("rough", {"op": op, "tolerance": error / 2}), 422, "tolerance_exceeded")
    scaled = {"op": "prepend_fragment", "fragment": "f (float[N,64] pixels) => (float[N,64] z) { z = Exp (pixels) }"}
    assert any("samples do not fit" in warning for warning in server.edited("rough", scaled)["warnings"])


def edit_with(server, ref, samples, *edits, **options):
    parts = {"request": json.dumps({"edits": edits, **options}), "samples": samples}
    return server.http.post(f"/models/{ref}/edit", files=parts)


def test_an_edit_brings_samples_which_the_result_keeps_and_is_compared_on(server, tmp_path):
    file, weights = save_two_layers(tmp_path)
    x = np.random.default_rng(2).normal(size=(70, 64)).astype(np.float32)
    publish_files(server, "brought", file, {"x": x[:1]})

    version = edit_with(server, "brought", npz(x=x), RENAME, {"op": "quantize", "method": "per_token"}).json()

    comparison, found = version["comparison"], np.array(server.outputs("brought:2", {"pixels": x.tolist()})["y"])
    expected = x @ weights["first"] @ weights["second"]
    cosines = (found * expected).sum(1) / np.linalg.norm(found, axis=1) / np.linalg.norm(expected, axis=1)
    assert comparison["outputs"]["y"]["cosine"] == pytest.approx({"min": cosines.min(), "mean": cosines.mean()})
    assert comparison["outputs"]["y"]["labels"] == {"changed": sum(found.argmax(1) != expected.argmax(1)), "total": 70}
    assert comparison["size"] == {
        "before_bytes": sum(each.stat().st_size for each in (file, *file.parent.glob("*.bin"))),
        "after_bytes": len(server.http.get("/models/brought:2/file").content),
    }
    assert comparison["speed"]["shapes"] == {"pixels": [64, 64]}
    for ref, rows in (("brought:1", 1), ("brought:2", 70)):
        assert server.edit(ref, dry_run=True).json()["comparison"]["outputs"]["y"]["labels"]["total"] == rows


def test_samples_may_be_for_the_inputs_that_the_edits_make_but_must_fit_one_side(server):
    server.publish("fitted", adding(1))
    prepend = {"op": "prepend_fragment", "fragment": "f (int64[N] n) => (float[N] z) { z = Cast <to = 1> (n) }"}
    assert edit_with(server, "fitted", npz(n=np.arange(5)), prepend).status_code == 201
    assert server.edit("fitted:2", dry_run=True).json()["comparison"]["inputs"] == "samples"
    for edit in (prepend, {"op": "quantize"}):
        assert "'z'" in refusal(edit_with(server, "fitted:1", npz(z=np.ones(5)), edit), 422, "invalid_samples")
    refusal(edit_with(server, "fitted:1", b"1,2,3"), 422, "invalid_samples")
    assert "-F samples=" in refusal(server.edit("fitted", samples={"x": [1]}), 422, "invalid_request")
    for parts, words in (({"samples": npz(x=np.ones(2))}, "-F request="), ({"sample": b""}, "mean 'samples'")):
        assert words in refusal(server.http.post("/models/fitted/edit", files=parts), 422, "invalid_request")


def test_a_narrower_child_is_compared_on_inputs_that_it_takes(server):
    server.publish("narrowed", adding(1))
    comparison = server.edited("narrowed", {"op": "set_input_shapes", "shapes": [[37]]})["comparison"]
    assert (comparison["ok"], comparison["outputs"]["y"]["elements"] % 37) == (True, 0)


def test_the_diff_and_the_comparison_use_the_names_that_callers_will(server):
    server.publish("shifted", adding(1))
    wrap = {"op": "apply_fragment", "fragment": "y = Neg (old)", "keep_outputs": True}
    version = server.edited("shifted", {"op": "rename", "names": {"y": "old"}}, wrap)
    assert version["diff"]["nodes"] == {"added": ["Neg_y"], "removed": [], "changed": ["Add_old"]}
    assert [node["name"] for node in server.http.get("/models/shifted:2/graph").json()["nodes"]] == ["Add_old", "Neg_y"]
    differs = {name: found["mismatches"] > 0 for name, found in version["comparison"]["outputs"].items()}
    assert (differs, version["comparison"]["ok"]) == ({"old": False, "y": True}, False)


@pytest.mark.parametrize(
    ("edit", "node"),
    [
        ({"op": "add_node", "op_type": "Add", "inputs": ["y"], "outputs": ["z"]}, "Add_z"),
        ({"op": "set_initializer", "name": "k", "value": 1, "dtype": "int64"}, "Add_y"),
        ({"op": "apply_fragment", "fragment": "z = Not (y)"}, "Not_z"),
    ],
)
def test_what_onnxruntime_refuses_is_blamed_on_the_edit_that_did_it(server, edit, node):
    server.upload("asked", adding(1))
    reply = server.edit("asked", edit, {"op": "set_initializer", "name": "spare", "value": 1})
    message = refusal(reply, 422, "invalid_edit")
    assert message.startswith(f"edit 0 ({edit['op']})")
    assert node in message


def test_an_edit_does_not_bring_back_a_model_that_was_deleted_meanwhile(start_server):
    server = start_server()
    server.publish("m", adding(1))
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.edit, "m", {"op": "optimize"})
        wait_until(lambda: list(server.store.glob(f"staging/*/{JOB_FILE}")), "the edit to begin")
        assert server.http.delete("/models/m?all=true").status_code == 200
        assert "deleted" in refusal(reply.result(), 404, "model_not_found")
    assert server.http.get("/models").json() == {"models": []}


def test_the_graph(server):
    server.publish("viewed", parse(BODIES))
    reply = server.http.get("/models/viewed/graph")
    graph = reply.json()
    assert reply.headers["x-model-version"] == "1"
    assert [node["name"] for node in graph["nodes"]] == ["double", "choose", "repeat", "walk"]
    assert graph["nodes"][0] == {
        "name": "double", "op_type": "Add", "domain": "", "inputs": ["x", "x"], "outputs": ["h"], "attributes": {}
    }  # fmt: skip
    (value,) = (value for value in graph["values"] if value["name"] == "h")
    assert (value["dtype"], value["shape"], value["producer"]) == ("float32", [2], "double")
    assert sorted(value["consumers"]) == ["minus", "plus", "step", "weigh"]
    assert [node["name"] for node in graph["nodes"][2]["attributes"]["body"]["nodes"]] == ["Identity_d", "step"]
    assert (graph["op_counts"]["Add"], graph["op_counts"]["If"]) == (4, 1)


def test_the_optimized_graph_shows_what_only_the_runtime_merges(server):
    dense = """g (float[N,2] x) => (float[N,2] y) <float[2,2] w = {1, 2, 3, 4}, float[2] b = {1, -99}> {
        p = MatMul (x, w) s = Add (p, b) r = Relu (s) y = Identity (r) }"""
    server.publish("fused", onnx_text(dense), device="cpu")
    server.edited("fused", {"op": "optimize"}, activate=True)
    assert server.http.get("/models/fused/graph").json()["op_counts"] == {"Gemm": 1, "Relu": 1}
    (node,) = server.http.get("/models/fused/graph?optimized=true").json()["nodes"]
    assert (node["op_type"], node["domain"], node["attributes"]["activation"]) == ("FusedGemm", "com.microsoft", "Relu")
    assert server.outputs("fused", [[1, 1]]) == {"y": [[5, 0]]}


def test_the_schema_describes_every_edit(server):
    body = server.http.get("/openapi.json").json()["paths"]["/models/{ref}/edit"]["post"]["requestBody"]
    kinds = body["content"]["application/json"]["schema"]["properties"]["edits"]["items"]["anyOf"]
    assert len({kind["properties"]["op"]["const"] for kind in kinds}) == 18
    assert "$ref" not in json.dumps(body)


def test_the_reply_has_the_results_graph_only_on_request(server):
    server.publish("drawn", onnx_text("g (float[N] x) => (float[N] y) { h = Neg (x) y = Abs (h) }"))
    rename = {"op": "rename", "names": {"h": "k"}}
    assert "graph" not in server.edit("drawn", rename, dry_run=True).json()
    reply, saved = server.edited("drawn", rename, graph=True), server.http.get("/models/drawn:2/graph").json()
    assert reply["graph"].pop("saved_names") == {"Neg_h": "Neg_k"}
    # Saving also drops the operator sets that no node uses.
    assert json.loads(json.dumps(reply["graph"]).replace("Neg_h", "Neg_k")) | {"opsets": saved["opsets"]} == saved
