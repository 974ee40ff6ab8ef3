"""A version's tokenizer and configuration, from upload to collection."""

import copy

import numpy as np
import pytest

from service.catalog import changes
from service.catalog.inheritance import not_inherited, with_live_settings
from service.core import assets
from service.core.tensors import Signature
from service.store import layout
from service.store.records import Content, ModelRecord, VersionRecord
from tests.catalog.uploading import adding_external, floats, put_alias, sha256, unzipped, upload_parts
from tests.support import text
from tests.support.models import adding
from tests.support.server import refusal, wait_until

FIRST = {"config.json": b'{"n": 1}', "notes/vocab.txt": b"a\nb\n"}
SECOND = FIRST | {"config.json": b'{"n": 2}'}


def assets_of(server, ref):
    reply = server.http.get(f"/models/{ref}/file")
    assert reply.status_code == 200, reply.text
    files = unzipped(reply.content) if reply.headers["content-type"] == "application/zip" else {}
    return {path: content for path, content in files.items() if path != "model.onnx"}


def test_assets_follow_their_version_from_upload_to_collection(site):
    server, backend = site.start(), site.open()
    assert upload_parts(server, "m", adding(1), assets=FIRST).status_code == 201
    assert upload_parts(server, "m", adding(1), assets=dict(reversed(FIRST.items()))).status_code == 200
    assert upload_parts(server, "m", adding(1), assets=SECOND).json()["version"] == 2
    assert set(backend.keys("assets")) == {layout.asset(sha256(each)) for each in (*FIRST.values(), *SECOND.values())}

    server.edited("m", {"op": "optimize"}, save_as="heir")
    assert put_alias(server, "m", "live", 1).status_code == 200
    assert (assets_of(server, "m"), assets_of(server, "heir")) == (FIRST, SECOND)

    assert server.http.delete("/models/m", params={"all": "true"}).status_code == 200
    needed = {layout.asset(sha256(each)) for each in SECOND.values()}
    wait_until(lambda: set(backend.keys("assets")) == needed, "the unused asset to be collected")


def test_a_damaged_asset_is_reported_and_an_upload_repairs_it(server):
    files = {"vocab.txt": b"to be damaged"}
    upload_parts(server, "damaged", adding(1), assets=files)
    (server.store / layout.asset(sha256(files["vocab.txt"]))).write_bytes(b"other")
    refusal(server.http.get("/models/damaged/file"), 503, "file_damaged")
    assert upload_parts(server, "damaged", adding(1), assets=files).status_code == 200
    assert server.http.get("/models/damaged/file", params={"asset": "vocab.txt"}).content == files["vocab.txt"]
    missing = server.http.get("/models/damaged/file", params={"asset": "vocab.text"})
    assert "vocab.txt" in refusal(missing, 404, "asset_not_found")


def test_the_same_bytes_can_be_weights_and_an_asset(server):
    files = {"k.bin": floats(7), "copy.bin": floats(7)}
    model = adding_external("k.bin")
    assert upload_parts(server, "twice", model, {"k.bin": floats(7)}, assets={"copy.bin": floats(7)}).is_success
    assert assets_of(server, "twice") == files
    clash = upload_parts(server, "twice", model, {"k.bin": floats(7)}, assets={"K.bin/a": b""})
    assert "cannot be in one folder" in refusal(clash, 422, "invalid_request")


def test_a_bare_upload_inherits_assets_only_if_it_is_the_same_model_or_asks(server):
    assert "no live assets" in refusal(server.upload("bare", adding(1), assets="inherit"), 422, "invalid_request")
    upload_parts(server, "bare", adding(1), assets=FIRST)
    assert server.upload("bare", adding(1)).status_code == 200
    server.publish("bare", adding(2), assets="inherit")
    assert assets_of(server, "bare") == FIRST
    server.publish("bare", adding(2), assets="null", activate="false")
    assert "assets=inherit" in " ".join(server.publish("bare", adding(3))["warnings"])
    assert assets_of(server, "bare:3") == assets_of(server, "bare:4") == {}


def test_an_idempotency_key_covers_the_assets(server):
    def send(content):
        parts = [("model", ("model.onnx", adding(1))), ("assets", ("onnx/config.json", content))]
        return server.http.post("/models/keyed", files=parts, headers={"Idempotency-Key": "assets"})

    assert [send(b"{}").status_code for _ in range(2)] == [201, 201]
    refusal(send(b"{ }"), 422, "idempotency_key_reused")
    assert assets_of(server, "keyed") == {"onnx/config.json": b"{}", "config.json": b"{}"}


@pytest.mark.parametrize("path", ["../a", "/a", "a//b", "a/./b", ".git/config", "a/b/c/d/e", "x" * 256, "Model.onnx"])
def test_an_assets_path_is_confined(server, path):
    refusal(upload_parts(server, "refused", adding(1), assets={path: b"{}"}), 422, "invalid_request")


def test_assets_are_limited_in_number_and_size(server):
    many = {f"{index}.txt": b"" for index in range(assets.MOST_ASSETS + 1)}
    large = {"a": b"a", "b": bytes(assets.MOST_ASSET_BYTES)}
    for files in (many, large):
        assert "64 assets" in refusal(upload_parts(server, "refused", adding(1), assets=files), 413, "body_too_large")


def test_columns_must_fit_and_are_inherited_while_they_do(server):
    def matrix(width):
        return adding(1).replace("[N]", f"[N, {width}]")

    assert "2 columns" in refusal(server.upload("named", matrix(2), columns="a,b,c"), 422, "invalid_setting")
    server.publish("named", matrix(2), columns="a,b")
    refusal(server.http.patch("/models/named", json={"columns": ["a"]}), 422, "invalid_setting")
    assert server.edited("named", {"op": "optimize"})["settings"]["columns"] == ["a", "b"]
    wider = server.publish("named", matrix(3), activate="true")
    assert (wider["settings"]["columns"], "`columns` were not inherited" in " ".join(wider["warnings"])) == (None, True)


@pytest.mark.parametrize(
    ("changed", "kept"),
    [
        ({"tokenizer.json": "b", "config.json": "a"}, {"task", "pooling"}),
        ({"tokenizer.json": "a", "config.json": "b"}, {"task"}),
        ({"tokenizer.json": "a", "config.json": "a", "1_Pooling/config.json": "a"}, {"task"}),
        ({}, set()),
    ],
)
def test_pooling_is_not_inherited_by_another_configuration(changed, kept):
    def version(files, **settings):
        digests = {path: sha256(each) for path, each in files.items()}
        content = Content(model=sha256("m"), runnable=sha256("m"), assets=digests)
        return VersionRecord(content=content, upload="", created="", settings=settings)

    live = version({"tokenizer.json": "a", "config.json": "a"}, task="embed", pooling="mean")
    record = changes.set_alias(changes.add_version(ModelRecord(name="m"), live), "live", {1: 1})
    heir = with_live_settings(record, version(changed), {}, Signature((), ()))
    assert heir.settings.keys() == kept
    assert bool(not_inherited(live, heir, {}, True)) == ("pooling" not in kept)


def test_text_callers_keep_their_tokenizer_through_bare_uploads_and_rollbacks(server):
    def embedding():
        return server.http.post("/predict", json={"model": "words", "text": "cat"}).json()["outputs"]["embedding"]

    files, retrained = text.sentence_files("Normalize"), text.model(words=100)
    text.publish(server, "words", text.model(), files)
    assert "assets=inherit" in refusal(server.upload("words", retrained), 409, "breaking_change")

    swapped = copy.deepcopy(text.TOKENIZER)
    vocabulary = swapped["model"]["vocab"]
    vocabulary["cat"], vocabulary["dog"] = vocabulary["dog"], vocabulary["cat"]
    text.publish(server, "words", text.model(), files | {"tokenizer.json": swapped})
    np.testing.assert_allclose(embedding(), text.unit_means(["dog"]), atol=1e-5)
    put_alias(server, "words", "live", 1)
    np.testing.assert_allclose(embedding(), text.unit_means(["cat"]), atol=1e-5)
    assert server.publish("words", retrained, assets="inherit")["task"] == "embed"
