"""Idempotency-Key, on two replicas of one bucket and on a folder."""

import asyncio
import json
import socket
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from service.admin import keyed_request
from service.catalog import receipts
from service.store.records import ModelRecord
from tests.catalog.uploading import added, put_alias
from tests.cli.support import Command, misused, printed
from tests.store.filling import copy_model
from tests.store.s3 import Place, Relay, slow_down
from tests.support.models import adding
from tests.support.server import Server, refusal, wait_until

RENAME = {"edits": [{"op": "rename", "names": {"y": "z"}}], "activate": True}
DENIED = 403, {}, b"<Error><Code>AccessDenied</Code></Error>"


@pytest.fixture(scope="module")
def place(seaweed, tmp_path_factory):
    place = Place(seaweed, tmp_path_factory.mktemp("place"))
    yield place
    place.close()


@pytest.fixture(scope="module")
def replicas(place, tmp_path_factory):
    def start(folder):
        return Server(folder, **place.settings())

    with ThreadPoolExecutor(2) as pool:
        servers = list(pool.map(start, [tmp_path_factory.mktemp("replica") for _ in range(2)]))
    servers[0].publish("original", adding(1))
    yield servers
    for each in servers:
        assert each.stop() == 0
        assert '"traceback"' not in each.log


@pytest.fixture
def name(place, replicas):
    """Of a model with one version."""
    copy_model(place.open(), "original", [name := f"m{uuid.uuid4().hex}"])
    yield name
    place.relay.mend()


@pytest.fixture
def key():
    return {"Idempotency-Key": str(uuid.uuid4())}


def versions(server, name):
    return server.http.get(f"/models/{name}").json()["versions"]


def lose_stored_replies(place):
    place.relay.intercept = lambda how, path, forward: DENIED if how == "PUT" and "/replies/" in path else forward()


def test_a_repeated_edit_gets_the_first_reply_from_any_replica(replicas, name, key):
    first, again = (each.http.post(f"/models/{name}/edit", json=RENAME, headers=key) for each in replicas)
    assert (first.status_code, again.status_code, again.content) == (201, 201, first.content)
    assert all(again.headers[header] == first.headers[header] for header in ("location", "etag", "content-type"))
    assert [reply.headers.get("idempotent-replayed") for reply in (first, again)] == [None, "true"]
    assert versions(replicas[0], name) == [1, 2]

    http = replicas[1].http
    for other in (
        http.post(f"/models/{name}/edit", json=RENAME | {"activate": False}, headers=key),
        http.post("/models/original/edit", json=RENAME, headers=key),
        http.delete(f"/models/{name}:1", headers=key),
    ):
        assert "new key" in refusal(other, 422, "idempotency_key_reused")
    foreign = http.post(f"/models/{name}/edit", json=RENAME, headers=key | {"Origin": "http://elsewhere.test"})
    refusal(foreign, 403, "foreign_origin")


def test_the_same_edit_at_once_on_two_replicas_makes_one_version(replicas, name, key):
    with ThreadPoolExecutor(2) as pool:
        left, right = pool.map(lambda each: each.http.post(f"/models/{name}/edit", json=RENAME, headers=key), replicas)
    assert (left.status_code, right.status_code) == (201, 201)
    assert all(left.json()[field] == right.json()[field] for field in ("version", "diff"))
    # Each replica has timed the runs itself.
    assert left.json()["comparison"] | {"speed": None} == right.json()["comparison"] | {"speed": None}
    assert versions(replicas[0], name) == [1, 2]


def test_an_edit_that_got_a_503_after_its_commit_is_not_made_again(place, replicas, name, key):
    is_down = threading.Event()

    def fail_at_commit(method, path, forward):
        if is_down.is_set() and name in path:
            return DENIED
        reply = forward()
        if method == "PUT" and path.endswith("/2.json"):
            return is_down.set()
        return reply

    place.relay.intercept = fail_at_commit
    refusal(replicas[0].http.post(f"/models/{name}/edit", json=RENAME, headers=key), 503, "store_unavailable")
    place.relay.mend()
    again = replicas[1].http.post(f"/models/{name}/edit", json=RENAME, headers=key)
    assert (again.status_code, again.json()["versions"], again.json()["version"]) == (201, [1, 2], 2)
    assert again.json()["diff"]["outputs"] == {"added": ["z"], "removed": ["y"], "changed": []}
    assert replicas[1].outputs(name, [1]) == {"z": [2]}


@pytest.mark.parametrize("is_stored", [True, False])
def test_a_late_repeat_undoes_no_later_change(place, replicas, name, is_stored):
    (left, right), model = replicas, f"/models/{name}"
    requests = [
        ("PATCH", model, {"json": {"batching": "off"}}),
        ("PUT", f"{model}/aliases/next", {"json": {"version": 2}, "headers": {"If-Match": '"r2"'}}),
        ("DELETE", f"{model}/aliases/next", {}),
        ("POST", f"/v2/repository{model}/unload", {}),
        ("POST", f"/v2/repository{model}/load", {}),
        # Each is sent with a new boundary.
        ("POST", model, {"files": {"model": ("m.onnx", adding(1))}, "params": {"batching": "force"}}),
        ("DELETE", f"{model}:1", {}),
    ]

    def send_all(server):
        return [
            server.http.request(
                method, path, **more | {"headers": {"Idempotency-Key": f"{name}-{index}", **more.get("headers", {})}}
            )
            for index, (method, path, more) in enumerate(requests)
        ]

    if not is_stored:
        lose_stored_replies(place)
    first = [(reply.status_code, reply.json().get("version")) for reply in send_all(left)]
    assert [status for status, _ in first] == [200, 200, 200, 200, 200, 201, 200]
    put_alias(left, name, "live", 2)
    etag = put_alias(left, name, "next", 3).headers["etag"]
    assert [(reply.status_code, reply.json().get("version")) for reply in send_all(right)] == first
    assert right.http.get(model).headers["etag"] == etag
    reused = right.http.patch(model, json={"batching": "auto"}, headers={"Idempotency-Key": f"{name}-0"})
    refusal(reused, 422, "idempotency_key_reused")


def test_a_receipt_outlasts_its_model(place, replicas, name, key):
    http = replicas[0].http
    lose_stored_replies(place)
    assert http.patch(f"/models/{name}", json={"batching": "off"}, headers=key).status_code == 200
    http.delete(f"/models/{name}?all=true")
    refusal(http.patch(f"/models/{name}", json={"batching": "off"}, headers=key), 409, "already_applied")


def test_a_refused_request_uses_up_no_key(replicas, name, key):
    refusal(put_alias(replicas[0], name, "next", 7, **key), 404, "version_not_found")
    assert put_alias(replicas[0], name, "next", 1, **key).status_code == 200
    refusal(put_alias(replicas[0], "not:a:name", "next", 1, **{"Idempotency-Key": "new"}), 404, "model_not_found")


@pytest.mark.parametrize("keys", [[""], ["a b"], ["k" * 256], [b"\xe9"], ["a", "b"]])
def test_a_bad_key_is_refused(replicas, keys):
    reply = replicas[0].http.delete("/models/original?all=true", headers=[("Idempotency-Key", each) for each in keys])
    assert "UUID" in refusal(reply, 422, "invalid_request")


def test_the_schema_offers_the_key_on_every_route_that_changes_something(replicas):
    paths = replicas[0].http.get("/openapi.json").json()["paths"]
    without = {
        path.rpartition("/")[2]
        for path, methods in paths.items()
        for method, operation in methods.items()
        if method != "get" and "Idempotency-Key" not in [each["name"] for each in operation.get("parameters", ())]
    }
    # Kept requests are in memory, and clearing them changes no model.
    assert without == {"predict", "embeddings", "rerank", "infer", "run", "compare", "index", "check", "requests"}


def test_a_change_outlasts_a_burst_of_slow_down(place, replicas, name):
    refused = []

    def throttle(method, path, forward):
        if len(refused) < 5 and method == "PUT" and name in path:
            return refused.append(path) or slow_down(method)
        return forward()

    place.relay.intercept = throttle
    assert put_alias(replicas[0], name, "next", 1).status_code == 200
    assert len(refused) == 5


def test_the_command_repeats_a_change_whose_reply_was_lost(replicas, name, tmp_path):
    relay = Relay(replicas[0].port)
    relay.intercept = lambda method, path, forward: relay.mend() or (forward() and None)
    (tmp_path / "edits.json").write_text(json.dumps(RENAME))
    ortserve = Command(tmp_path, relay.url)
    try:
        assert f"{name}:2 published" in printed(ortserve("edit", name, "edits.json", "--idempotency-key", name))
        assert (len(relay.requests), versions(replicas[0], name)) == (2, [1, 2])
        stored = replicas[1].http.delete(f"/models/{name}:1", headers={"Idempotency-Key": name})
        refusal(stored, 422, "idempotency_key_reused")
        assert "ASCII" in misused(ortserve("edit", name, "edits.json", "--idempotency-key", "é"))

        relay.intercept = lambda method, path, forward: relay.mend() or (forward() and (504, {}, b"<html>"))
        assert printed(ortserve("rm", f"{name}:1")) == f"{name}:1 deleted\n"
    finally:
        relay.shutdown()
        relay.server_close()


def test_an_upload_whose_caller_left_is_known_after_a_restart_on_a_folder(start_server, key):
    server, body = start_server(), adding(1).encode()
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        head = f"Host: localhost\r\nIdempotency-Key: {key['Idempotency-Key']}\r\nContent-Length: {len(body)}"
        connection.sendall(f"POST /models/m HTTP/1.1\r\n{head}\r\n\r\n".encode() + body)
        wait_until(lambda: list(server.store.glob("staging/*/lock")) or server.events("model changed"), "the upload")
    wait_until(lambda: server.events("version published"), "the upload to end")
    server.http.patch("/models/m", json={"batching": "off"})
    server.stop()

    server = start_server()
    again = server.http.post("/models/m", content=body, headers=key)
    assert (again.status_code, again.json()["version"], added(server, "m")) == (201, 1, (2, 1))


def request_of(key, body=b"", boundary=b"", piece=100):
    """After its body has been read in pieces of that size."""
    headers = [(b"idempotency-key", key), (b"content-type", b"multipart/form-data; boundary=" + boundary)]
    pieces = [body[start : start + piece] for start in range(0, len(body) + 1, piece)]

    async def receive():
        return {"type": "http.request", "body": pieces.pop(0), "more_body": bool(pieces)}

    scope = {"method": "POST", "path": "/", "root_path": "", "query_string": b"", "headers": headers}
    request = keyed_request.KeyedRequest(scope, receive)
    asyncio.run(request.read_rest(2**20, ""))
    return request


def test_a_digest_depends_neither_on_the_boundary_nor_on_how_the_body_arrives(monkeypatch):
    monkeypatch.setattr(keyed_request, "_HASH_BYTES", 1)

    def digest(boundary, piece, content=b"ab"):
        return request_of(b"k", b"--%b\r\n%b\r\n--%b--" % (boundary, content, boundary), boundary, piece).digest

    (only,) = {digest(boundary, piece) for boundary in (b"abab", b"0123456789") for piece in (1, 2, 3, 7, 100)}
    assert only != digest(b"abab", 3, b"ba")


def test_a_record_keeps_only_its_latest_receipts(monkeypatch):
    monkeypatch.setattr(receipts, "MOST_RECEIPTS", 2)
    record, requests = ModelRecord(name="m"), [request_of(key) for key in (b"a", b"b", b"c")]
    for request in [*requests, None]:
        receipts.current_request.set(request)
        record = receipts.apply_once(lambda now: now.model_copy(update={"unloaded": not now.unloaded}), record)
    assert list(record.receipts) == [request.key for request in requests[1:]]
