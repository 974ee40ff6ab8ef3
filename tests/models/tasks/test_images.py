"""Images through a server, for a model that names a picture's strongest colour."""

import base64
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from tests.support.models import onnx_text
from tests.support.pictures import picture, saved
from tests.support.server import refusal

COLOURS = ("red", "lime", "blue")
CONFIG = {"architectures": ["ViTForImageClassification"], "model_type": "vit", "id2label": dict(enumerate(COLOURS))}
RED, LIME, BLUE = (saved(Image.new("RGB", (5, 4), colour)) for colour in COLOURS)
CUT_SHORT = saved(picture(64, 64), "JPEG")[:-300]


def upload(server, name, dtype="float", batch="N", **preprocessor):
    graph = f"""g ({dtype}[{batch}, 3, 8, 8] pixel_values) => ({dtype}[{batch}, 3] logits) {{
        means = GlobalAveragePool (pixel_values) logits = Flatten (means) }}"""
    documents = {"config.json": CONFIG, "preprocessor_config.json": {"size": 8} | preprocessor}
    assets = [("assets", (path, json.dumps(document))) for path, document in documents.items()]
    return server.http.post(f"/models/{name}", files=[("model", ("model.onnxtxt", onnx_text(graph))), *assets])


def encoded(data):
    return base64.b64encode(data).decode()


def classify(server, *images, model="colours"):
    images = [encoded(image) if isinstance(image, bytes) else image for image in images]
    return server.http.post("/predict", json={"model": model, "images": images})


@pytest.fixture(scope="module", autouse=True)
def colours(server):
    reply = upload(server, "colours")
    assert reply.json().get("task") == "classify_image", reply.text


def test_each_image_gets_its_label_and_scores(server):
    wrapped = base64.encodebytes(LIME).decode()
    outputs = classify(server, BLUE, f"data:image/png;base64,{encoded(RED)}", wrapped).json()["outputs"]
    assert outputs["label"] == ["blue", "red", "lime"]
    # The means are -1, -1 and 1.
    weights = np.exp([-1, -1, 1])
    assert outputs["scores"][0] == pytest.approx(dict(zip(COLOURS, weights / weights.sum(), strict=True)), abs=1e-6)


@pytest.mark.parametrize("media_type", ["image/png", "image/jpeg"])
@pytest.mark.parametrize("side", [4, 1000])
def test_the_body_may_be_the_file(server, media_type, side):
    data = saved(Image.new("RGB", (side, side), "lime"), compress_level=0)
    reply = server.http.post("/predict?model=colours", content=data, headers={"Content-Type": media_type})
    assert reply.json()["outputs"]["label"] == ["lime"]


@pytest.mark.parametrize(("name", "options"), [("half", {"dtype": "float16"}), ("single", {"batch": 1})])
def test_other_forms_of_input_take_images(server, name, options):
    assert upload(server, name, **options).status_code == 201
    assert classify(server, RED, BLUE, model=name).json()["outputs"]["label"] == ["red", "blue"]


@pytest.mark.parametrize(
    ("image", "status", "code", "cause"),
    [
        (CUT_SHORT, 422, "invalid_image", "cut short"),
        (saved(picture(8, 8), "GIF"), 422, "invalid_image", "JPEG, PNG or WebP"),
        (b"", 422, "invalid_image", "JPEG, PNG or WebP"),
        (saved(Image.new("1", (8001, 8000))), 413, "image_too_large", "64,000,000 pixels"),
        (saved(picture(402, 2)), 413, "image_too_large", "200 to 1"),
        ("not base64!", 422, "invalid_request", "base64"),
        ("données", 422, "invalid_request", "base64"),
        ({"url": "cat.jpg"}, 422, "invalid_request", "base64"),
        (None, 422, "invalid_request", "base64"),
    ],
    ids=range(9),
)
def test_a_bad_image_is_named_by_its_position(server, image, status, code, cause):
    message = refusal(classify(server, RED, RED, image, RED), status, code)
    assert "item 2 of 'images'" in message
    assert cause in message


def test_no_url_is_fetched(server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/cat.jpg"
        assert "fetches no URL" in refusal(classify(server, url), 422, "invalid_request")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_the_number_of_images_is_limited(server):
    refusal(classify(server, *[RED] * 257), 413, "too_many_items")
    refusal(classify(server), 422, "invalid_request")


def test_callers_get_their_own_answers_in_order(server):
    orders = np.random.default_rng(0).integers(0, 3, (8, 60))
    with ThreadPoolExecutor(len(orders)) as callers:
        replies = callers.map(lambda order: classify(server, *((RED, LIME, BLUE)[at] for at in order)), orders)
    assert [reply.json()["outputs"]["label"] for reply in replies] == np.array(COLOURS)[orders].tolist()


def test_failed_requests_give_back_their_room(server):
    for _ in range(520):
        refusal(classify(server, CUT_SHORT, RED), 422, "invalid_image")
    assert classify(server, RED).json()["outputs"]["label"] == ["red"]


def test_a_very_large_image_is_answered_and_leaves_no_warning(server):
    assert (
        classify(server, saved(Image.new("1", (4100, 4000)).convert("P")), BLUE).json()["outputs"]["label"][1] == "blue"
    )
    refusal(classify(server, saved(Image.new("1", (10_000, 10_000)))), 413, "image_too_large")
    assert "Warning" not in server.log


def test_an_unsupported_step_refuses_the_upload_by_name(server):
    assert "do_pad" in refusal(upload(server, "padded", do_pad=True), 422, "unsupported_preprocessing")


def test_a_size_that_the_model_does_not_take_refuses_the_upload(server):
    reply = upload(server, "larger", size=16)
    assert reply.status_code == 422
    assert "16" in reply.json()["error"]
