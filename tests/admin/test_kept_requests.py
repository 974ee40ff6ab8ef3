"""A real server keeps requests, gives them to its admin alone, and uses them as samples."""

import base64
import io
import json

import httpx
import numpy as np
import pytest

from tests.models.tasks import test_images as images
from tests.support import text
from tests.support.load import concurrently
from tests.support.models import adding, onnx_text
from tests.support.server import refusal, wait_until

KINKED = onnx_text("g (float[N] x) => (float[N] y) <float k = {1}> { a = Abs (x) y = Add (a, k) }")


def download(server, ref, **query):
    return server.http.get(f"/models/{ref}/requests", params=query)


def kept(server, ref, **query):
    reply = download(server, ref, **query)
    assert reply.status_code == 200, reply.text
    return {name: array.tolist() for name, array in np.load(io.BytesIO(reply.content)).items()}


def test_nothing_is_kept_until_the_setting_is_on_and_then_the_latest(server):
    server.publish("latest", adding(1))
    server.outputs("latest", [-1])
    assert "keep_requests" in refusal(download(server, "latest"), 409, "requests_not_kept")
    server.http.patch("/models/latest", json={"keep_requests": 3})
    refusal(download(server, "latest"), 404, "kept_requests_not_found")
    for value in range(5):
        server.outputs("latest", [value, value])
    refusal(server.predict("latest", ["a"]), 422, "invalid_value")
    assert kept(server, "latest") == {"x": [2, 2, 3, 3, 4, 4]}
    assert kept(server, "latest", form="turns") == {"turn_0/x": [2, 2], "turn_1/x": [3, 3], "turn_2/x": [4, 4]}
    assert download(server, "latest").headers["cache-control"] == "no-store"
    for query in ({"kind": "old"}, {"knid": "recent"}):
        refusal(download(server, "latest", **query), 422, "invalid_request")


@pytest.mark.parametrize("how", ["clear", "off", "delete"])
def test_the_requests_are_dropped(server, how):
    before = server.metric("ortserve_kept_request_bytes")
    server.publish(how, adding(1), keep_requests=5)
    server.outputs(how, [1])
    assert server.metric("ortserve_kept_request_bytes") > before
    if how == "clear":
        assert server.http.delete("/models/clear/requests").status_code == 204
    elif how == "off":
        server.http.patch("/models/off", json={"keep_requests": None})
    else:
        server.http.delete("/models/delete?all=true")
    assert server.metric("ortserve_kept_request_bytes") == before


def test_they_serve_an_upload_a_run_a_comparison_and_quantizing(server):
    weights = ", ".join(str(n % 7 - 3) for n in range(64 * 64))
    model = onnx_text(f"g (float[N,64] x) => (float[N,64] y) <float[64,64] w = {{{weights}}}> {{ y = MatMul (x, w) }}")
    server.publish("used", model, keep_requests=50)
    rows = np.random.default_rng(0).normal(size=(4, 10, 64)).astype(np.float32)
    answers = [server.outputs("used", each.tolist())["y"] for each in rows]
    file = download(server, "used").content
    reply = server.http.post("/models/copy", files={"model": ("m.onnxtxt", model), "samples": ("s.npz", file)})
    assert reply.status_code == 201, reply.text
    ran = server.http.post("/models/used/run", json={"inputs_file": base64.b64encode(file).decode()}).json()
    np.testing.assert_allclose(ran["outputs"]["y"], np.concatenate(answers), atol=1e-4)
    ran = server.http.post("/models/used/run", json={"kept": "recent"}).json()
    np.testing.assert_allclose([turn["outputs"]["y"] for turn in ran["turns"]], answers, atol=1e-4)

    edited = server.edited("used", {"op": "quantize", "method": "static"}, kept="recent")
    assert "calibrated on 40 rows of samples" in str(edited["warnings"])
    sides = {"a": {"model": "used:1"}, "b": {"model": "used:2"}}
    compared = server.http.post("/compare", json=sides | {"kept": "recent"}).json()
    assert (compared["ok"], compared["generated"], compared["outputs"]["y"]["elements"]) == (False, [], rows.size)

    refusal(server.http.post("/compare", json=sides | {"kept": "disagreed"}), 404, "kept_requests_not_found")
    refusal(server.http.post("/compare", json=sides | {"kept": "recent", "inputs": [1]}), 422, "invalid_request")
    refusal(server.edit("used", kept=["recent"]), 422, "invalid_request")


def test_texts_are_kept_as_tokens_and_padded_under_the_mask(server):
    text.publish(server, "texts", text.model("sentence_embedding"), text.sentence_files(), keep_requests=9)
    for each in text.TEXTS:
        assert server.http.post("/predict", json={"model": "texts", "text": each}).status_code == 200
    arrays = kept(server, "texts")
    real = [ids[: sum(mask)] for ids, mask in zip(arrays["input_ids"], arrays["attention_mask"], strict=True)]
    assert real == [text.encode(each).ids for each in text.TEXTS]


def test_of_more_texts_than_are_kept_the_short_ones_stay_too(server):
    text.publish(server, "lengths", text.model("sentence_embedding"), text.sentence_files(), keep_requests=40)
    assert server.http.post("/predict", json={"model": "lengths", "text": ["cat", "the cat sat"] * 50}).is_success
    assert len({sum(mask) for mask in kept(server, "lengths")["attention_mask"]}) == 2


def test_images_are_kept_as_pixels(server):
    images.upload(server, "colours")
    server.http.patch("/models/colours", json={"keep_requests": 9})
    assert images.classify(server, images.BLUE).status_code == 200
    np.testing.assert_allclose(np.mean(kept(server, "colours")["pixel_values"], axis=(2, 3)), [[-1, -1, 1]])


def test_a_table_is_kept_as_the_models_inputs(server):
    model = onnx_text("""g (float[N,1] age, string[N,1] plan) => (float[N,1] a, string[N,1] p) {
        a = Neg (age) p = Identity (plan) }""")
    server.publish("table", model, keep_requests=9)
    body = "plan,age\n猫,3\ngold,4\n".encode()
    assert server.http.post("/predict?model=table", content=body, headers={"Content-Type": "text/csv"}).is_success
    assert kept(server, "table") == {"age": [[3], [4]], "plan": [["猫"], ["gold"]]}


def test_a_sequences_turns_are_not_kept(server):
    model = onnx_text("g (float[1] x, float[1] h) => (float[1] y, float[1] hn) { y = Add (x, h) hn = Identity (y) }")
    server.publish("stream", model, state="h=hn", keep_requests=9)
    server.outputs("stream", {"x": [1]}, sequence={"id": "a", "start": True})
    assert "sequences" in refusal(download(server, "stream"), 404, "kept_requests_not_found")


def test_the_requests_on_which_a_shadow_disagreed_are_kept_apart(server):
    server.publish("shadowed", adding(1), keep_requests=100)
    server.publish("shadowed", KINKED, activate=False)
    assert server.http.post("/models/shadowed/rollout", json={"version": 2, "steps": [0]}).status_code == 202

    def has_disagreed():
        concurrently(lambda value: server.outputs("shadowed", [value]), [1, -2, 3, 4])
        return download(server, "shadowed", kind="disagreed").is_success

    wait_until(has_disagreed, "a disagreement")
    assert set(kept(server, "shadowed", kind="disagreed")["x"]) == {-2}
    assert set(kept(server, "shadowed")["x"]) == {1, -2, 3, 4}


def test_only_the_servers_owner_gets_them_without_a_key(server):
    server.publish("private", adding(1), keep_requests=1)
    for method in ("GET", "DELETE"):
        for headers, code in (({"Origin": "http://a.example"}, "foreign_origin"), ({"Via": "1.1 a"}, "admin_required")):
            refusal(server.http.request(method, "/models/private/requests", headers=headers), 403, code)


def test_any_worker_gives_the_admin_the_requests_of_all(start_server):
    server = start_server(workers=2, admin_key="admin", predict_key="caller")
    server.http.headers.update({"Authorization": "Bearer admin", "Connection": "close"})
    server.publish("m", adding(1), keep_requests=100)
    concurrently(lambda value: server.outputs("m", [value]), range(60))
    assert all(sorted(kept(server, "m")["x"]) == list(range(60)) for _ in range(6))
    for method in ("GET", "DELETE"):
        url = f"{server.url}/models/m/requests"
        refusal(httpx.request(method, url, headers={"Authorization": "Bearer caller"}), 403, "admin_required")
        refusal(httpx.request(method, url), 401, "invalid_key")
    assert server.http.delete("/models/m/requests").status_code == 204
    assert server.metric("ortserve_kept_request_bytes") == 0


def test_only_the_admin_reads_what_was_found_on_samples(server):
    lookup = onnx_text("g (int64[N] i) => (float[N] y) <float[2] t = {1, 2}> { y = Gather (t, i) }")
    np.savez(samples := io.BytesIO(), i=[43217, 0])
    server.http.post("/models/found", files={"model": ("m", lookup), "samples": ("s.npz", samples.getvalue())})
    assert "43217" in str(server.http.get("/models/found").json()["warnings"])
    # A caller behind a proxy is no admin.
    seen = server.http.get("/models/found", headers={"Via": "1.1 a"}).json()
    assert "43217" not in str(seen["warnings"])
    # The reason would give the largest sample as the range in which requests may merge.
    assert all("admin key" in each for each in (seen["batching"]["reason"], *seen["warnings"]))
    server.publish("plain", lookup)
    assert server.http.get("/models/plain", headers={"Via": "1.1 a"}).json() == server.http.get("/models/plain").json()


def test_an_inputs_value_reaches_its_caller_in_an_error_and_never_the_log(server):
    model = onnx_text("g (int64[N] i) => (float[N] y) <float[2] t = {1, 2}> { y = Gather (t, i) }")
    server.publish("lookup", model, keep_requests=9)
    np.savez(samples := io.BytesIO(), i=[731_904_562])
    as_table = {"params": {"model": "lookup"}, "headers": {"Content-Type": "text/csv"}}
    replies = [
        server.predict("lookup", [731_904_562]),
        server.predict("lookup", ["731904562!"]),
        server.http.post("/predict", content="i\n731904562!\n", **as_table),
        server.http.post("/models/lookup/run", content=json.dumps({"inputs": [731_904_562]})),
        server.http.post("/models/lookup", files={"model": ("m", model), "samples": ("s.npz", samples.getvalue())}),
    ]
    assert [(reply.status_code, "731904562" in reply.text) for reply in replies] == [(422, True)] * len(replies)
    assert "run_failed" in server.log
    assert "731904562" not in server.log


def test_a_refused_edit_is_logged_without_its_message_which_may_quote_a_sample(server):
    server.publish("refused", adding(1))
    refusal(server.edit("refused", {"op": "quantize", "method": "none"}), 422, "invalid_edit")
    assert [line.get("error") for line in server.events("request failed") if line["code"] == "invalid_edit"] == [None]
