"""Ensembles and Python models of a repository: reading, readiness, loads, and the routes that need an ONNX file."""

import numpy as np
import pytest

from service.cli.views import model_rows, version_rows
from service.store import layout
from tests.support.models import bare_session, parse
from tests.support.pipelines import PORTS, PYTHON, chain, code, python_model
from tests.support.server import Server, refusal, wait_until
from tests.support.triton import BATCHED, ROWS, index, infer, inferred, layer, load, unload, write
from tests.transport.grpc.calls import Calls

COMPLETING = """
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "x", "data_type": "TYPE_FP32", "dims": [4]})
        config.add_output({"name": "y", "data_type": "TYPE_FP32", "dims": [4]})
        config.set_max_batch_size(8)
        return config
"""
PIPELINE = {
    **python_model("double", "x * 2"),
    "layer/config.pbtxt": BATCHED,
    "layer/1/model.onnx": layer(1),
    **chain("inner", "double", "layer"),
    **chain("a_outer", "double", "inner"),
}


def assert_gives(server, name, expected):
    np.testing.assert_allclose(inferred(server, name)["y"], expected, rtol=1e-4, atol=1e-4)


def through_layer(x, seed=1):
    return bare_session(layer(seed)).run(["y"], {"x": x})[0]


def reason(server, name):
    (entry,) = index(server, name)
    assert (entry["state"] == "READY") == (server.http.get(f"/v2/models/{name}/ready").status_code == 200)
    return entry.get("reason")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    files = {
        **PIPELINE,
        "bare/3/model.py": code("x + 1", more=COMPLETING),
        "bare/2/model.py": "raise SystemExit",
        "named/config.pbtxt": PYTHON + 'default_model_filename: "other.py" version_policy { all {} }',
        "named/1/other.py": code("x + 1"),
        "named/2/other.py": code("x + 2"),
        **python_model("broken", "x", initialize="import a_missing_package"),
        **chain("on_broken", "broken", "layer"),
        **chain("on_nothing", "absent", "layer"),
        **chain("misfit", "layer", "layer"),
        "fixed/1/model.onnx": parse("g (float[1, 4] x) => (float[1, 4] y) { y = Neg (x) }"),
        "garbled/1/model.onnx": b"\x93NUMPY",
        **chain("ping", "pong"),
        **chain("pong", "ping"),
        "untyped/config.pbtxt": chain("", "layer")["/config.pbtxt"].replace("data_type: TYPE_FP32,", ""),
    }
    folder = tmp_path_factory.mktemp("pipelines")
    server = Server(folder, triton_repository=write(folder / "repository", files))
    yield server
    server.stop()


def test_nested_ensembles_answer_without_version_folders(served):
    assert reason(served, "a_outer") is None
    assert_gives(served, "a_outer/versions/1", through_layer(ROWS * 4))


def test_a_python_model_needs_no_configuration_and_follows_one(served):
    assert_gives(served, "bare/versions/3", ROWS + 1)
    assert served.http.get("/v2/models/bare/config").json()["max_batch_size"] == 8
    assert_gives(served, "named/versions/1", ROWS + 1)
    assert_gives(served, "named", ROWS + 2)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("broken", "a_missing_package"),
        ("on_broken", "a_missing_package"),
        ("on_nothing", "'absent'"),
        ("misfit", "`dims`"),
        ("ping", "cycle"),
        ("untyped", "`data_type`"),
    ],
)
def test_what_cannot_answer_is_not_ready_and_says_why(served, name, cause):
    assert cause in reason(served, name)
    for reply in (infer(served, name), served.predict(name, {"x": ROWS.tolist()})):
        assert reply.status_code in (404, 503)
        assert cause in reply.json()["error"]
    logged = served.events("an ensemble is not ready") + served.events("a model of the Triton repository is left out")
    assert cause in next(event["reason"] for event in logged if event["model"] == name)
    assert cause in load(served, name).json()["error"]
    assert served.http.get("/readyz").status_code == 200


def test_descriptions_give_the_kind_and_the_steps(served):
    models = {
        each["name"]: (each["kind"], each["in_repository"]) for each in served.http.get("/models").json()["models"]
    }
    assert [models[name] for name in ("layer", "double", "inner")] == [
        ("onnx", True),
        ("python", True),
        ("ensemble", True),
    ]
    inner = served.http.get("/models/inner").json()
    assert inner["steps"][1] == {"model": "layer", "version": None, "inputs": {"x": "t1"}, "outputs": {"y": "y"}}
    assert inner["outputs"] == [{"name": "y", "dtype": "float32", "shape": [None, 3]}]
    assert "'absent'" in served.http.get("/models/on_nothing").json()["warnings"][-1]


def test_remedies_name_only_steps_that_a_repositorys_model_accepts(served):
    assert reason(served, "garbled").endswith("put the .onnx file in the version's folder")
    assert "`ortserve edit` on the file" in served.http.get("/models/fixed").json()["batching"]["reason"]
    assert "ORTSERVE_KEEP_REQUESTS=200" in served.http.get("/models/layer/requests").json()["error"]
    turn = served.predict("layer", {"x": ROWS.tolist()}, sequence={"id": "a", "start": True})
    assert "config.pbtxt" in refusal(turn, 422, "no_state")
    assert "ortserve rollout" not in refusal(served.http.get("/models/layer/rollout"), 404, "rollout_not_found")


def test_the_command_line_shows_kinds_and_steps(served):
    assert model_rows(served.http.get("/models").json()["models"])[1][::3] == (
        "a_outer",
        "ensemble, from the Triton repository",
    )
    rows = version_rows(served.http.get("/models/inner").json())
    assert [text for label, text in rows if label == "step"] == ["double: x -> t1", "layer: t1 -> y"]


@pytest.mark.parametrize("name", ["double", "inner"])
def test_routes_that_need_an_onnx_file_refuse_the_other_kinds(served, name):
    rename = {"op": "rename", "names": {"x": "z"}}
    inputs = {"inputs": {"x": ROWS.tolist()}}
    for reply in (
        served.http.get(f"/models/{name}/file"),
        served.http.get(f"/models/{name}/graph"),
        served.http.get(f"/models/{name}/requests"),
        served.http.post(f"/models/{name}/run", json=inputs),
        served.http.post("/compare", json={"a": {"model": "layer"}, "b": {"model": name}, **inputs}),
        served.edit(name, rename, dry_run=True),
        served.edit(name, rename, save_as="copy"),
    ):
        refusal(reply, 422, "not_onnx")
    for reply in (
        served.edit(name, rename),
        served.upload(name, layer(1)),
        served.http.patch(f"/models/{name}", json={"state": {"x": "y"}}),
        served.http.put(f"/models/{name}/aliases/next", json={"version": 1}),
        served.http.post(f"/models/{name}/rollout", json={"version": 1}),
        served.http.delete(f"/models/{name}?all=true"),
    ):
        refusal(reply, 409, "model_read_only")
    for path in ("/v1/models/", "/v2/models/"):
        assert served.http.get(path + name).status_code == 200


def test_a_load_reads_changed_steps_for_every_worker_and_a_failed_one_changes_nothing(start_server, tmp_path):
    root = write(tmp_path / "repository", {**PIPELINE, **python_model("pid", "x * 0 + os.getpid()")})
    server = start_server(triton_repository=root, workers=2)
    write(root, {**python_model("double", "x * 3"), "layer/1/model.onnx": layer(2)})
    assert load(server, "a_outer").status_code == 200
    for _ in range(10):
        assert_gives(server, "a_outer", through_layer(ROWS * 9, seed=2))

    write(root, python_model("double", "x * 4", initialize="1 / 0"))
    assert "ZeroDivisionError" in refusal(load(server, "inner"), 422, "python_failed")
    write(root, {**python_model("double", "x * 3"), **chain("inner", "layer", "layer")})
    assert "`dims`" in refusal(load(server, "inner"), 422, "invalid_config")
    for _ in range(10):
        assert_gives(server, "inner", through_layer(ROWS * 3, seed=2))

    def starts():
        return sum(event["model"] == "pid" for event in server.events("version loaded"))

    wait_until(lambda: starts() == 2, "both workers to start the model")
    assert load(server, "pid").status_code == 200
    assert starts() == 2


def test_an_ensemble_follows_its_steps_and_takes_its_own_along(start_server, tmp_path):
    files = {**PIPELINE, **chain("other", "layer"), **python_model("double", "x", initialize="1 / 0")}
    server = start_server(grpc_port=0, triton_repository=(root := write(tmp_path / "repository", files)))
    assert "ZeroDivisionError" in reason(server, "a_outer")
    write(root, python_model("double", "x * 2"))
    assert load(server, "double").status_code == 200
    assert reason(server, "a_outer") is None
    assert unload(server, "layer").status_code == 200
    assert reason(server, "a_outer") == "its step 'layer' is not ready: unloaded"
    assert load(server, "a_outer").status_code == 200
    assert_gives(server, "a_outer", through_layer(ROWS * 4))

    def unloaded_with(name):
        body = {"parameters": {"unload_dependents": True}}
        assert server.http.post(f"/v2/repository/models/{name}/unload", json=body).status_code == 200
        return {each["name"] for each in server.http.post("/v2/repository/index").json() if "reason" in each}

    # A load has named `double`, and `other` needs `layer`.
    assert unloaded_with("a_outer") == {"a_outer", "inner"}
    with Calls(server) as calls:
        calls.call("RepositoryModelUnload", model_name="other", parameters={"unload_dependents": {"bool_param": True}})
    assert [reason(server, name) for name in ("other", "layer", "double")] == ["unloaded", "unloaded", None]


def test_a_restart_runs_the_code_that_is_there_now(start_server, tmp_path):
    root = write(tmp_path / "repository", {**PIPELINE, **python_model("later_broken", "x")})
    first = start_server(triton_repository=root)
    etags = [first.http.get(f"/models/{name}").headers["etag"] for name in ("double", "inner")]
    first.stop()
    write(root, {**python_model("double", "x * 3"), **python_model("later_broken", "x", initialize="1 / 0")})
    second = start_server(triton_repository=root)
    assert_gives(second, "inner", through_layer(ROWS * 3))
    assert "ZeroDivisionError" in reason(second, "later_broken")
    assert [second.http.get(f"/models/{name}").headers["etag"] for name in ("double", "inner")] == etags
    assert not second.events("unused files were not collected")


def test_the_budget_counts_processes_and_keeps_the_steps_of_one_ensemble_together(start_server, tmp_path):
    files = {**PIPELINE, **python_model("alone", "x"), **chain("twice", "double", "alone", ports=PORTS)}
    server = start_server("--read-only", triton_repository=write(tmp_path / "repository", files), memory_budget_mb=1)
    assert_gives(server, "inner", through_layer(ROWS * 2))
    loads = len(server.events("version loaded"))
    for _ in range(3):
        assert_gives(server, "inner", through_layer(ROWS * 2))
    assert len(server.events("version loaded")) == loads
    assert server.metric("ortserve_loaded_bytes") > 2**22
    assert_gives(server, "twice", ROWS * 2)
    assert not server.http.get("/models/layer").json()["loaded"]
    assert reason(server, "inner") is None
    assert_gives(server, "layer", through_layer(ROWS))
    # A model that is not running is started to see if it is ready, but only if its files have changed.
    loads = len(server.events("version loaded"))
    assert reason(server, "alone") is None
    assert len(server.events("version loaded")) == loads
    write(tmp_path / "repository", python_model("alone", "x", initialize="1 / 0"))
    wait_until(lambda: "ZeroDivisionError" in index(server, "twice")[0].get("reason", ""), "the start to fail")


def test_a_model_may_change_its_kind_and_its_old_files_are_freed(start_server, tmp_path):
    root = write(tmp_path / "repository", {"m/1/model.onnx": layer(1)})
    first, replica = start_server(triton_repository=root), start_server(triton_repository=root)
    blob = first.store / "blobs" / first.http.get("/models/m").json()["sha256"]
    write(root, python_model("m", "x + 1"))
    assert load(first, "m").status_code == 200
    wait_until(lambda: replica.http.get("/models").json()["models"][0]["kind"] == "python", "the replica to follow")
    assert_gives(replica, "m", ROWS + 1)
    wait_until(lambda: not blob.exists(), "the ONNX file to be collected")
    # The release that knows only ONNX writes to this folder, and must find nothing of the Python model there.
    records = (first.store / layout.model_folder("m", str(root))).iterdir()
    assert not any("python" in file.read_text() for file in records)
    write(root, {"m/config.pbtxt": BATCHED})
    assert load(replica, "m").status_code == 200
    assert_gives(replica, "m", through_layer(ROWS))
