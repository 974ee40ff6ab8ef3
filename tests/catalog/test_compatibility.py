"""A version that callers cannot use takes no traffic unless somebody says so, and an upload forgets nothing."""

import base64

import numpy as np

from service.codecs.npy import write_npz
from tests.catalog.uploading import added, put_alias, sha256, stored, upload_parts
from tests.cli.support import Command, printed, refused
from tests.graph.edits.rewriting import weighted
from tests.support.models import adding, onnx_text
from tests.support.server import refusal, wait_until

RENAMED = onnx_text("g (float[N] features) => (float[N] y) { y = Neg (features) }")
# It is sound, although not every number that validation might make up lies in its domain.
WIDER = onnx_text("g (float[N] x) => (float[N] y, float[N] z) { n = Neg (x)  y = Log (x)  z = Acos (n) }")


def table(size):
    values = ", ".join(map(str, range(size)))
    return onnx_text(f"g (int64[N] x) => (float[N] y) <float[{size}] t = {{{values}}}> {{ y = Gather (t, x) }}")


def samples(*x):
    return write_npz({"x": np.array(x)})


def test_a_version_that_answers_none_of_its_samples_is_refused(server):
    reply = upload_parts(server, "failing", table(3), samples=samples(7, 8), activate=True)
    assert "out of data bounds" in refusal(reply, 422, "samples_failed")
    refusal(server.http.get("/models/failing"), 404, "model_not_found")
    assert upload_parts(server, "failing", adding(1), samples=samples(1.0, 2.0)).status_code == 201
    reply = server.edit("failing", {"op": "set_initializer", "name": "k", "value": "NaN"}, activate=True)
    assert "'y' holds NaN" in refusal(reply, 422, "samples_failed")
    assert added(server, "failing") == (1, 1)


def test_a_changed_signature_goes_live_only_if_that_is_said(server, tmp_path):
    server.publish("signed", adding(1))
    assert "drops the input 'x'" in refusal(server.upload("signed", RENAMED), 409, "breaking_change")
    assert server.http.get("/models/signed").json()["versions"] == [1]
    wait_until(lambda: sha256(RENAMED) not in stored(server, "blobs"), "the refused file to be collected")

    server.publish("signed", RENAMED, activate=False)
    (tmp_path / "m.onnx").write_text(RENAMED)
    ortserve = Command(tmp_path, server.url)
    assert "--activate" in refused(ortserve("push", "signed", "m.onnx"))
    for alias in ("live", "new"):
        refusal(put_alias(server, "signed", alias, {"1": 1, "2": 9}), 409, "breaking_change")
    assert put_alias(server, "signed", "live", {"1": 1, "2": 0}).status_code == 200
    assert added(server, "signed") == (1, 1)
    pushed = ortserve("push", "signed", "m.onnx", "--activate")
    assert "live -> 2" in printed(pushed)
    assert b"version 2 drops the input 'x'" in pushed.stderr


def test_a_canary_may_offer_more_than_its_baseline_but_not_less(server):
    server.publish("wider", adding(1))
    assert server.publish("wider", WIDER)["aliases"]["live"] == {"version": 2}
    assert "drops the output 'z'" in refusal(
        put_alias(server, "wider", "live", {"1": 1, "2": 9}), 409, "breaking_change"
    )
    for target in (1, {"1": 1, "2": 9}, {"1": 1, "2": 99}):
        assert put_alias(server, "wider", "live", target).status_code == 200


def test_a_check_says_what_a_move_would_do_and_changes_nothing(server):
    def check(**target):
        return server.http.post("/models/checked/aliases/live/check", json=target)

    server.publish("checked", adding(1), keep_versions=2)
    server.publish("checked", adding(2), activate=False)
    server.publish("checked", onnx_text("g (float[N] x) => (float[N] z) { z = Neg (x) }"), activate=False)
    server.http.post("/models/checked/rollout", json={"version": 2}).raise_for_status()
    etag = server.http.get("/models/checked").headers["etag"]
    refusal(check(weights={"1": 1, "3": 1}), 409, "breaking_change")
    refusal(check(version=4), 404, "version_not_found")
    foreseen = check(version=3).json()
    assert foreseen.pop("warnings") == [
        "version 3 drops the output 'y'",
        "the rollout of version 2 will be cancelled",
        "version 1 will be deleted, since it is past `keep_versions` and has no alias",
    ]
    assert server.http.get("/models/checked").headers["etag"] == etag
    assert foreseen.items() <= server.http.put("/models/checked/aliases/live", json={"version": 3}).json().items()


def test_failing_on_the_live_versions_samples_is_a_breaking_change(server):
    # The live version does not answer the last one either.
    assert upload_parts(server, "table", table(6), samples=samples(0, 5, 1, 9)).status_code == 201
    assert "on row 1," in refusal(server.upload("table", table(3)), 409, "breaking_change")
    *_, warning = server.publish("table", table(3), activate=True)["warnings"]
    assert warning.startswith("version 2 fails on samples that version 1 answers: on row 1,")
    assert put_alias(server, "table", "live", 1).json()["warnings"] == []
    assert "on row 1," in refusal(put_alias(server, "table", "live", {"1": 9, "2": 1}), 409, "breaking_change")
    assert server.publish("table", table(7))["warnings"] == []
    put_alias(server, "table", "live", 1)
    assert put_alias(server, "table", "live", 2).json()["warnings"] == [warning]


def test_without_samples_the_input_that_admission_made_up_stands_in(server):
    server.publish("bare", adding(1))
    one_row = onnx_text("g (float[N] x) => (float[N] y) <int64[1] s = {1}> { y = Reshape (x, s) }")
    assert "a made-up input that version 1 answers" in refusal(server.upload("bare", one_row), 409, "breaking_change")
    assert "'y' holds NaN" in refusal(server.upload("bare", adding("nan")), 409, "breaking_change")
    assert added(server, "bare") == (1, 1)


def test_tritons_load_goes_ahead_and_logs_what_it_breaks(server):
    server.publish("loaded", adding(1))
    sent = {"config": "{}", "file:1/model.onnx": base64.b64encode(RENAMED.encode()).decode()}
    assert server.http.post("/v2/repository/models/loaded/load", json={"parameters": sent}).status_code == 200
    assert server.outputs("loaded", {"features": [1]}) == {"y": [-1]}
    logged = server.events("an alias has moved, and its callers may break")
    assert "version 2 drops the input 'x'" in [each["reason"] for each in logged if each["model"] == "loaded"]


def test_an_upload_inherits_what_fits_unless_it_declines(server):
    def summing(op):
        # No made-up input is one of the two categories.
        return onnx_text(f"""g (string[N] x, float[N,2] h) => (float[N,2] y) {{
            e = ai.onnx.ml.OneHotEncoder <cats_strings = ["red", "blue"], zeros = 0> (x)  y = {op} (h, e) }}""")

    def kept(version):
        return [*(version["settings"][key] for key in ("batching", "precision", "state")), version["warnings"]]

    real = write_npz({"x": np.array(["red", "blue"]), "h": np.zeros((2, 2), np.float32)})
    upload_parts(server, "heir", summing("Add"), samples=real, batching="off", precision="tf32", state="h=y")
    assert kept(server.publish("heir", summing("Sub"))) == ["off", "tf32", {"h": "y"}, []]
    assert server.upload("heir", summing("Sub")).status_code == 200

    *settings, warnings = kept(server.publish("heir", summing("Sub"), batching="force", state="null", samples="null"))
    assert settings == ["force", "tf32", {}]
    assert any("uploading real inputs as `samples` would help" in warning for warning in warnings)
    put_alias(server, "heir", "live", 2)
    assert "does not keep 'h'" in refusal(put_alias(server, "heir", "live", {"2": 9, "3": 1}), 409, "breaking_change")

    server.http.patch("/models/heir", json={"batching": "force"})
    *settings, warnings = kept(server.publish("heir", adding(1), activate=True))
    assert settings == ["auto", "tf32", {}]
    for lost in ("samples were not inherited", "`batching: force` is not inherited", "does not keep 'h'"):
        assert any(lost in warning for warning in warnings), warnings
    forced = server.publish("heir", adding(1), batching="force")
    assert (forced["settings"]["batching"], forced["warnings"]) == ("force", [])


def test_an_activated_approximation_has_a_default_tolerance(server):
    graph = (
        "g (float[N,64] x) => (int64[N] y) { a = Abs (x)  s = MatMul (a, w)  y = ArgMax <axis = 1, keepdims = 0> (s) }"
    )
    server.publish("twins", weighted(graph, w=np.float32([[1, 1]] + [[0, 0.0001]] * 63)))
    refusal(server.edit("twins", {"op": "quantize"}, activate=True), 422, "tolerance_exceeded")
    assert server.outputs("twins", [[1] * 64]) == {"y": [1]}
