"""Replicas on one folder or bucket, and a store that fails under them."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

from service.store import layout
from service.store.ledger import Ledger
from tests.catalog.uploading import added, adding_external, floats, put_alias, sha256, unzipped, upload_parts
from tests.store.filling import blobs_in, copy_model
from tests.store.s3 import KEYS
from tests.support.models import adding
from tests.support.server import PATIENCE_SECONDS, refusal, wait_until


def test_a_model_lives_its_whole_life_across_replicas_on_a_bucket(in_bucket, s3):
    left, right = in_bucket.start(), in_bucket.start(cache_mb=0.000001)
    assert upload_parts(left, "m", adding_external("sub/w"), {"w": floats(1)}).status_code == 201
    assert added(right, "m") == (1, 1)
    assert unzipped(right.http.get("/models/m/file").content)["sub/w"] == floats(1)
    assert right.http.post("/models/m/run", json={"inputs": {"x": [1]}}).json()["outputs"] == {"y": [2]}
    right.edited("m", save_as="copy")

    with ThreadPoolExecutor(2) as pool:
        published = pool.map(lambda server, amount: server.publish("m", adding(amount)), (left, right), (20, 30))
        amounts = dict(zip((each["version"] for each in published), (20, 30), strict=True))
    for server in (left, right):
        assert {number: added(server, f"m:{number}")[1] for number in (2, 3)} == amounts

    put_alias(right, "m", "live", 1)
    wait_until(lambda: added(left, "m") == (1, 1), "the rollback")
    left.http.delete("/models/m?all=true")
    wait_until(lambda: sha256(adding(20)) not in s3.names("blobs"), "the first collection")
    assert added(left, "copy") == (1, 1)
    right.http.delete("/models/copy?all=true")
    wait_until(lambda: not s3.names("blobs") | s3.names("verdicts") | s3.names("claims"), "the second collection")
    assert KEYS["s3_secret_access_key"] not in left.log + right.log


def test_a_replica_killed_in_mid_upload_loses_nothing_that_it_acknowledged(in_bucket, s3):
    server = in_bucket.start()
    server.publish("m", adding(1))

    def kill_at_commit(method, path, forward):
        if method == "PUT" and path.endswith("/2.json"):
            return server.process.send_signal(signal.SIGKILL)
        return forward()

    s3.relay.intercept = kill_at_commit
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(server.upload, "m", adding(2)).exception()
    s3.relay.mend()
    server = in_bucket.start()
    assert added(server, "m") == (1, 1)
    assert server.publish("m", adding(2))["versions"] == [1, 2]


def test_a_poll_is_one_request_and_a_change_touches_only_its_model(in_bucket, s3):
    server = in_bucket.start()
    server.publish("m", adding(1))
    server.stop()
    copy_model(backend := in_bucket.open(), "m", [f"other-{index}" for index in range(20)])
    server, ledger = in_bucket.start(), Ledger(backend)
    record = ledger.read("m")

    s3.relay.requests.clear()
    wait_until(lambda: len(s3.relay.requests) >= 3, "three polls")
    assert {(method, path.rpartition("/")[2]) for method, path in s3.relay.requests} == {("GET", "changed")}
    ledger.commit(record.model_copy(update={"revision": 2, "aliases": {**record.aliases, "new": {1: 1}}}))
    wait_until(lambda: "new" in server.http.get("/models").json()["models"][0]["aliases"], "the alias")
    assert not [path for _, path in s3.relay.requests if "other-" in path or ("list-type" in path and "m-" not in path)]


def test_an_alias_moves_once_its_version_is_warm_and_holds_up_no_other_model(in_bucket, s3):
    writer, reader = in_bucket.start(), in_bucket.start()
    writer.publish("slow", adding(1))
    writer.http.patch("/models/slow", json={"batching": "off"})
    copy_model(in_bucket.open(), "slow", ["quick"])
    writer.publish("slow", adding(2), activate=False)
    wait_until(lambda: (added(reader, "slow"), added(reader, "quick")) == ((2, 1), (2, 1)), "the reader to catch up")
    reached, go_on = threading.Event(), threading.Event()

    def delay(method, path, forward):
        if method == "GET" and path.endswith(sha256(adding(2))):
            reached.set()
            go_on.wait(PATIENCE_SECONDS)
        return forward()

    s3.relay.intercept = delay
    try:
        put_alias(writer, "slow", "live", 3)
        assert reached.wait(PATIENCE_SECONDS)
        put_alias(writer, "quick", "live", 1)
        wait_until(lambda: added(reader, "quick") == (1, 1), "the other model's alias")
        assert added(reader, "slow") == (2, 1)
        assert not reader.events("a model was skipped")
    finally:
        go_on.set()
    wait_until(lambda: added(reader, "slow") == (3, 2), "the slow model's alias")


def is_down(server):
    failures = server.events("the store cannot be read; loaded models still answer")
    return len(failures) > len(server.events("the store answers again"))


def only_loaded_models_answer(server):
    for reply in (
        server.predict("m:1", [0]),
        server.predict("unknown", [0]),
        server.http.get("/models/m"),
        server.upload("m", adding(3)),
        put_alias(server, "m", "live", 1),
    ):
        refusal(reply, 503, "store_unavailable")
    assert added(server, "m") == (2, 1)
    assert server.http.get("/readyz").status_code == server.http.get("/models").status_code == 200
    wait_until(lambda: is_down(server), "the poll to fail")


def recovers(server):
    wait_until(lambda: not is_down(server), "the store to answer")
    assert added(server, "m:1") == (1, 1)
    assert '"traceback"' not in server.log


def with_an_unloaded_version(site):
    server = site.start(unload_after_s=0.01)
    server.publish("m", adding(1))
    server.http.patch("/models/m", json={"batching": "off"})
    wait_until(lambda: not server.http.get("/models/m:1").json()["loaded"], "the old version to be unloaded")
    return server


def test_loaded_models_answer_while_the_bucket_is_down_or_hangs(in_bucket, s3):
    server, woken = with_an_unloaded_version(in_bucket), threading.Event()
    s3.relay.intercept = lambda *_: woken.wait(PATIENCE_SECONDS) and None
    try:
        only_loaded_models_answer(server)
        # The server gave up by itself, and did not wait for the client's timeouts.
        assert "does not answer" in server.http.get("/models/m").json()["error"]
    finally:
        woken.set()
    only_loaded_models_answer(server)
    s3.relay.mend()
    recovers(server)


def test_loaded_models_answer_while_the_folder_hangs_or_has_gone(in_folder):
    server = with_an_unloaded_version(in_folder)
    # Opening a pipe that nobody writes blocks, as any file does on a network volume whose server has gone.
    files = [server.store / layout.JOURNAL, server.store / layout.record(layout.model_folder("m"), 2)]
    for file in files:
        file.with_suffix(".kept").hardlink_to(file)
        os.mkfifo(file.with_suffix(".pipe"))
        file.with_suffix(".pipe").replace(file)
    only_loaded_models_answer(server)
    for file in files:
        file.with_suffix(".kept").replace(file)
    wait_until(lambda: not is_down(server), "the store to answer")

    away = server.store.rename(server.store.with_name("away"))
    only_loaded_models_answer(server)
    away.rename(server.store)
    recovers(server)


def test_a_damaged_file_is_never_used_and_an_upload_mends_it_for_every_replica(site):
    first = site.start()
    first.publish("m", adding(1))
    model, weights = adding_external("w"), {"w": floats(2)}
    upload_parts(first, "m", model, weights)
    first.stop()
    backend = site.open()
    # Still a valid file, which only its hash gives away.
    backend.replace(layout.blob(sha256(floats(2))), floats(7))

    left, right = site.start(), site.start()
    assert sha256(floats(2)) in refusal(right.predict("m", [0]), 503, "model_unavailable")
    assert "SHA-256" in left.http.get("/models/m").json()["warnings"][-1]
    for reply in (
        left.http.get("/models/m/file"),
        left.http.get("/models/m/graph"),
        left.http.post("/models/m/run", json={}),
        left.edit("m"),
    ):
        assert "upload it again" in refusal(reply, 503, "file_damaged")
    assert added(left, "m:1") == (1, 1)
    assert left.http.get("/readyz").status_code == 200

    assert upload_parts(left, "m", model, weights).status_code == 200
    assert added(left, "m") == (2, 2)
    wait_until(lambda: right.http.get("/models/m").json()["loaded"], "the other replica to load it by itself")
    assert added(right, "m") == (2, 2)


def test_a_loaded_version_outlasts_damage_to_its_weights_and_a_damaged_example_is_made_again(in_folder):
    server = in_folder.start()
    upload_parts(server, "m", adding_external("w"), {"w": floats(2)})
    backend = in_folder.open()
    (example,) = blobs_in(backend) - Ledger(backend).read("m").versions[1].content.digests
    backend.replace(layout.blob(example), b"damaged")
    assert server.http.patch("/models/m", json={"threads": 1}).status_code == 200
    assert sha256(backend.read(layout.blob(example))) == example

    backend.replace(layout.blob(sha256(floats(2))), floats(7))
    refusal(server.http.get("/models/m/file"), 503, "file_damaged")
    assert added(server, "m") == (1, 2)


def test_every_change_is_logged_with_what_it_did(server):
    server.publish("logged", adding(1), keep_versions=1)
    server.http.patch("/models/logged", json={"batching": "off"})
    put_alias(server, "logged", "next", 2)
    server.http.delete("/models/logged/aliases/next")
    server.http.delete("/models/logged?all=true")
    events = [event for event in server.events("model changed") if event["model"] == "logged"]
    assert [event["revision"] for event in events] == [1, 2, 3, 4, 5]
    assert [[event.get(key) for key in ("aliases", "removed", "settings")] for event in events] == [
        [{"live": {"1": 1}}, None, {"keep_versions": 1}],
        [{"live": {"2": 1}}, [1], None],
        [{"next": {"2": 1}}, None, None],
        [{"next": None}, None, None],
        [{"live": None}, [2], {"keep_versions": None}],
    ]
    assert events[1]["added"] == {
        "2": {"sha256": sha256(adding(1)), "parent": "logged:1", "settings": {"batching": "off"}}
    }
