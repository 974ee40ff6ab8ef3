from datetime import UTC, datetime
from urllib.parse import quote

import pytest

from tests.catalog.uploading import added, put_alias, sha256
from tests.support.models import adding
from tests.support.server import refusal

ODD_NAMES = ["%2e%2e", "%00", "%ff", "a%0a", "a%2Fb", "-a", "a:", "a:1:2", "a:-1", "a:" + "9" * 40, "a" * 129]
ODD_NAMES += ["a" * 5000, quote("größe"), quote("a:\u0661"), "%ed%a0%80", "a%20b"]


@pytest.fixture(scope="module")
def described(server):
    return server.publish("described", adding(1), device="cpu")


def test_the_description_has_what_the_interface_promises(server, described):
    expected = {
        "name": "described",
        "version": 1,
        "sha256": sha256(adding(1)),
        "size_bytes": len(adding(1)),
        "unloaded": False,
        "parent": None,
        "edits": [],
        "inputs": [{"name": "x", "dtype": "float32", "shape": ["N"], "optional": False}],
        "outputs": [{"name": "y", "dtype": "float32", "shape": ["N"]}],
        "devices": ["cpu"],
        "placement": {"cpu": 1},
        "fallback_reason": None,
        "versions": [1],
        "kind": "onnx",
        "in_repository": False,
        "aliases": {"live": {"version": 1}},
        "warnings": [],
    }
    assert {key: described[key] for key in expected} == expected
    assert datetime.fromisoformat(described["created"]).tzinfo == UTC
    assert (described["batching"]["mergeable"], described["batching"]["paddable"]) == (True, False)
    for ref in ("described", "described:1", "described:live"):
        assert server.http.get(f"/models/{ref}").json() == described
    summary = {key: expected[key] for key in ("name", "kind", "in_repository", "versions", "aliases")}
    assert summary in server.http.get("/models").json()["models"]


@pytest.mark.parametrize("suffix", ["", "/file"])
@pytest.mark.parametrize(
    ("ref", "code", "remedy"),
    [
        ("Described", "model_not_found", "did you mean 'described'"),
        ("described:0", "version_not_found", "use one of: 1"),
        ("described:lve", "alias_not_found", "did you mean 'live'"),
    ],
)
def test_an_unknown_ref_says_what_exists(server, described, ref, suffix, code, remedy):
    assert remedy in refusal(server.http.get(f"/models/{ref}{suffix}"), 404, code)


def test_deletes_spare_what_is_in_use_and_free_no_number(server):
    def delete(ref):
        return server.http.delete(f"/models/{ref}")

    server.publish("doomed", adding(1), max_batch_rows=3)
    server.publish("doomed", adding(2), activate=False)
    put_alias(server, "doomed", "next", 2)
    assert "'live'" in refusal(delete("doomed:1"), 409, "version_in_use")
    assert "'next'" in refusal(delete("doomed:2"), 409, "version_in_use")
    for unclear in ("doomed", "doomed?all=false", "doomed:next", "doomed:2?all=true", "doomed?all=perhaps"):
        assert "all" in refusal(delete(unclear), 422, "invalid_request")

    delete("doomed/aliases/next")
    assert delete("doomed:2").json()["versions"] == [1]
    refusal(delete("doomed:2"), 404, "version_not_found")
    refusal(server.predict("doomed:2", [0]), 404, "version_not_found")

    assert delete("doomed?all=true").status_code == 200
    refusal(delete("doomed?all=true"), 404, "model_not_found")
    refusal(server.predict("doomed", [0]), 404, "model_not_found")
    assert "doomed" not in [model["name"] for model in server.http.get("/models").json()["models"]]

    again = server.publish("doomed", adding(3))
    assert (again["versions"], again["settings"]["max_batch_rows"]) == ([3], 64)
    assert added(server, "doomed") == (3, 3)


@pytest.mark.parametrize("name", ODD_NAMES, ids=lambda name: name[:12])
def test_an_odd_name_is_refused_in_the_usual_form_on_every_route(server, described, name):
    for method, path in [
        *((method, f"/models/{name}") for method in ("GET", "POST", "PATCH", "DELETE")),
        *((method, f"/models/{name}/aliases/a") for method in ("PUT", "DELETE")),
        *((method, f"/models/described/aliases/{name}") for method in ("PUT", "DELETE")),
        ("GET", f"/models/{name}/file"),
        ("GET", f"/docs/assets/{name}"),
        ("GET", f"/{name}"),
    ]:
        body = {"version": 1} if method == "PUT" else {}
        reply = server.http.request(method, path, json=body, headers={"X-Request-Id": "odd"})
        assert reply.status_code in (404, 422), (method, path, reply.text)
        assert reply.json().keys() == {"error", "code"}
        assert len(reply.json()["error"]) < 400
        assert reply.headers["x-request-id"] == "odd"


def test_the_longest_name_is_stored(server):
    name = "9" + "a._-" * 31 + "..."
    server.publish(name, adding(4))
    assert added(server, name) == (1, 4)
