"""A store written in format 1. Every release must open it, so the fixture is never written again."""

import shutil
from pathlib import Path

from tests.catalog.uploading import added, floats, sha256, unzipped, upload_parts
from tests.store.s3 import READING_KEYS

FIXTURE = Path(__file__).parent / "fixtures" / "format-1"


def test_a_format_1_store_opens_whole_and_answers(start_server, tmp_path):
    shutil.copytree(FIXTURE, tmp_path / "store")
    server = start_server()
    aliases = {"live": {"version": 1}, "canary": {"weights": {"1": 0.9, "3": 0.1}}}
    assert server.http.get("/models").json()["models"] == [
        {"name": "Text", "kind": "onnx", "in_repository": False, "versions": [1, 3], "aliases": aliases},
        {
            "name": "external",
            "kind": "onnx",
            "in_repository": False,
            "versions": [1],
            "aliases": {"live": {"version": 1}},
        },
    ]
    assert [added(server, ref) for ref in ("Text", "Text:3", "external")] == [(1, 1), (3, 2), (1, 5)]

    third = server.http.get("/models/Text:3").json()
    assert third["parent"] == "Text:2"
    assert {"device": "cpu", "max_batch_rows": 8, "batching": "off"}.items() <= third["settings"].items()
    file = server.http.get("/models/Text:3/file").content
    assert (sha256(file), len(file)) == (third["sha256"], third["size_bytes"])

    files = unzipped(server.http.get("/models/external/file").content)
    model = files.pop("model.onnx")
    assert files == {"weights/k.bin": floats(5)}
    assert upload_parts(server, "deleted", model, files).json()["versions"] == [2]
    assert {blob.name for blob in (FIXTURE / "blobs").iterdir()} <= {b.name for b in server.store.glob("blobs/*")}


def test_a_folder_copied_to_a_bucket_opens_there_with_keys_that_cannot_store_new_analyses(s3, start_server):
    for file in FIXTURE.rglob("*"):
        if file.is_file():
            s3.objects.put(str(file.relative_to(FIXTURE)), file.read_bytes())
    server = start_server(**s3.settings(**READING_KEYS, read_only=True))
    assert [added(server, ref) for ref in ("Text", "Text:3", "external")] == [(1, 1), (3, 2), (1, 5)]
    checked = [event["sha256"] for event in server.events("checking a stored version again")]
    assert len(checked) == len(set(checked)) == 3
    size = server.http.get("/models/Text:3").json()["size_bytes"]
    assert size == len(server.http.get("/models/Text:3/file").content)
