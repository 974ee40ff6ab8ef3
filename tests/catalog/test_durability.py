"""What a server finds after a kill, a full disk, damage or an upgrade."""

import resource
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from service.schemas.analysis import CHECKS_REVISION
from tests.catalog.uploading import (
    added,
    adding_external,
    begin_upload,
    floats,
    padded,
    put_alias,
    sha256,
    stored,
    upload_parts,
)
from tests.support.models import adding
from tests.support.server import refusal, wait_until


def test_a_kill_keeps_all_that_was_acknowledged_and_nothing_else(start_server):
    server = start_server()
    server.publish("m", adding(1), max_batch_rows=5)
    server.http.patch("/models/m", json={"batching": "off"})
    put_alias(server, "m", "live", 1)
    server.http.delete("/models/m:2")
    content = padded(adding(2), 5 * 2**20)
    with begin_upload(server, "interrupted", content[:-1], len(content)):
        wait_until(lambda: any(f.stat().st_size for f in server.store.glob("staging/*/*")), "bytes on disk")
        assert upload_parts(server, "m", adding_external("w"), {"w": floats(3)}).status_code == 201
        server.stop(signal.SIGKILL)
    assert stored(server, "staging")

    server = start_server()
    assert not stored(server, "staging")
    assert server.http.get("/models").json()["models"] == [
        {"name": "m", "kind": "onnx", "in_repository": False, "versions": [1, 3], "aliases": {"live": {"version": 3}}}
    ]
    assert (added(server, "m"), added(server, "m:1")) == ((3, 3), (1, 1))
    assert server.http.get("/models/m").json()["settings"]["max_batch_rows"] == 5
    assert not server.events("checking a stored version again")

    server.http.delete("/models/m?all=true")
    server.stop(signal.SIGKILL)
    assert start_server().publish("m", adding(4))["versions"] == [4]


def test_a_shutdown_lets_an_admission_finish(start_server):
    server = start_server()
    with ThreadPoolExecutor(1) as pool:
        upload = pool.submit(server.upload, "m", adding(1))
        wait_until(lambda: upload.done() or stored(server, "staging"), "the upload to begin")
        server.process.terminate()
        assert upload.result().status_code == 201
    assert server.stop() == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_full_disk_is_a_507_that_leaves_nothing(site, tmp_path):
    server = site.start()
    server.publish("m", adding(1))
    resource.prlimit(server.worker_pid, resource.RLIMIT_FSIZE, (2**20, 2**20))
    content = padded(adding(2), 5 * 2**20)
    refusal(server.upload("m", content), 507, "store_full")
    refusal(upload_parts(server, "m", adding_external("w"), {"w": content}), 507, "store_full")
    assert not list(tmp_path.glob("*/staging/*"))
    assert added(server, "m") == (1, 1)
    assert server.publish("m", adding(3))["version"] == 2


def test_blobs_are_collected_when_their_last_version_goes(start_server):
    server = start_server()
    shared = floats(1, 2)
    first, second = (adding_external("w", offset=offset) for offset in (0, 4))
    upload_parts(server, "first", first, {"w": shared})
    upload_parts(server, "second", second, {"w": shared})

    server.http.delete("/models/first?all=true")
    wait_until(lambda: sha256(first.SerializeToString()) not in stored(server, "blobs"), "the first collection")
    # Other sessions, so that the files are read again.
    assert server.http.patch("/models/second", json={"threads": 1}).status_code == 200
    assert added(server, "second") == (1, 2)
    assert not server.events("checking a stored version again")

    server.http.delete("/models/second?all=true")
    wait_until(lambda: not stored(server, "blobs") | stored(server, "verdicts"), "the second collection")


def test_a_analysis_of_other_checks_is_recomputed_once(start_server):
    server = start_server()
    upload_parts(server, "m", adding_external("sub/w"), {"w": floats(1)})
    server.stop()
    (analysis,) = server.store.glob("verdicts/*")
    older = analysis.with_name(analysis.name.replace(f"-{CHECKS_REVISION}.json", "-0.json"))
    analysis.rename(older).write_text(older.read_text().replace('"mergeable":true', '"mergeable":false'))

    server = start_server()
    assert server.http.get("/models/m").json()["batching"]["mergeable"]
    assert added(server, "m") == (1, 1)
    assert len(server.events("checking a stored version again")) == 1
    assert analysis.exists()


def test_damage_stays_with_its_model_and_an_upload_mends_a_file(start_server):
    server = start_server()
    for amount, name in enumerate(("whole", "blob", "record"), 1):
        server.publish(name, adding(amount))
    server.stop()
    next(server.store.glob("models/record-*/1.json")).write_text("{")
    # The binary form of the text, which only another validation can make again.
    (runnable,) = (blob for blob in server.store.glob("blobs/*") if floats(2) + b"B\x01k" in blob.read_bytes())
    runnable.write_bytes(b"damaged")

    server = start_server()
    assert server.http.get("/readyz").status_code == 200
    assert added(server, "whole") == (1, 1)
    assert "backup" in refusal(server.predict("record", [0]), 503, "store_unavailable")
    assert "upload it again" in refusal(server.predict("blob", [0]), 503, "model_unavailable")
    assert server.upload("blob", adding(2)).status_code == 200
    assert added(server, "blob") == (1, 2)

    (event,) = server.events("a record is damaged; restore it from a backup, or delete its model")
    assert "record-" in event["record"]
    assert server.metric("ortserve_damaged_records") == 1
    server.http.delete("/models/whole?all=true")
    wait_until(lambda: sha256(adding(1)) not in stored(server, "blobs"), "a collection beside the damaged record")
    assert sha256(adding(3)) in stored(server, "blobs")
    assert server.http.delete("/models/record?all=true").status_code == 200
    wait_until(lambda: sha256(adding(3)) not in stored(server, "blobs"), "the damaged model's collection")
    assert server.metric("ortserve_damaged_records") == 0
