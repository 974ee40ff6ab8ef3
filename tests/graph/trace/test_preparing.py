"""Runs on texts, images and tables."""

import numpy as np
import pytest

from tests.models.tasks import test_images
from tests.support import text
from tests.support.models import onnx_text
from tests.support.server import refusal


def post(server, model, body, media_type, query=""):
    return server.http.post(f"/models/{model}/run?{query}", content=body, headers={"Content-Type": media_type})


def test_each_text_is_a_turn(server):
    text.publish(server, "mood", model := text.model("logits", 3), text.classifier_files("a", "b", "c"))
    texts = ["the cat sat", "dogs ran far " * 9, ("a", "mat")]
    reply = server.http.post("/models/mood/run", json={"text": texts}).json()
    found = [turn["outputs"]["logits"][0] for turn in reply["turns"]]
    np.testing.assert_allclose(found, text.bare_outputs(model, texts), atol=1e-5)
    assert reply["warnings"] == [f"the texts at the positions 1 were cut to the model's {text.MOST_TOKENS} tokens"]
    assert "takes no `images`" in refusal(post(server, "mood", test_images.RED, "image/png"), 422, "wrong_task")
    refusal(server.http.post("/models/mood/run", json={"text": "a", "inputs": {}}), 422, "invalid_request")


def test_an_image_is_prepared_as_for_a_prediction(server):
    assert test_images.upload(server, "colours", dtype="float16").status_code == 201
    reply = post(server, "colours", test_images.BLUE, "image/png").json()
    assert reply["outputs"]["logits"] == [pytest.approx([-1, -1, 1])]
    assert "item 0" in refusal(post(server, "colours", test_images.CUT_SHORT, "image/jpeg"), 422, "invalid_image")


def test_a_table_is_read_by_the_versions_columns_and_checked_from_the_query(server):
    server.publish("root", onnx_text("g (float[N,2] x) => (float[N,2] y) { [root] y = Sqrt (x) }"))
    assert server.http.patch("/models/root", json={"columns": ["a", "b"]}).status_code == 200
    assert post(server, "root", "b,a\n4,9\n", "text/csv").json()["outputs"] == {"y": [[3, 2]]}
    reply = post(server, "root", "b,a\n-4,9\n", "text/csv", "sane_floats=true&outputs=").json()
    assert ([(each["node"], each["position"]) for each in reply["failures"]], reply["outputs"]) == (
        [("root", [0, 1])],
        {},
    )
    refusal(post(server, "root", '{"assert": {}}', "application/json", "sane_floats=true"), 422, "invalid_request")
    refusal(server.http.post("/models/root/run", json={"text": "a"}), 422, "no_task")
