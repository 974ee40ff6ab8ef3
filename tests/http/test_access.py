import os
import re
import signal
from urllib.parse import quote

import pytest

from service.core.config import Config
from service.core.errors import Forbidden
from service.http.access import Access
from service.http.requester import Requester
from tests.catalog.uploading import added
from tests.support.models import adding
from tests.support.protocol import tensor
from tests.support.server import ORTSERVE, Server, refusal, wait_until

CHANGES = [
    ("POST", "/models/m"),
    ("PATCH", "/models/m"),
    ("PUT", "/models/m/aliases/a"),
    ("DELETE", "/models/m/aliases/a"),
    ("POST", "/models/m/aliases/a/check"),
    ("POST", "/models/m/rollout"),
    ("DELETE", "/models/m/rollout"),
    ("DELETE", "/models/m?all=true"),
    ("POST", "/v2/repository/models/m/load"),
    ("POST", "/v2/repository/models/m/unload"),
]
ADMIN = [*CHANGES, ("GET", "/models/m/file"), ("GET", "/models/m/graph"), ("POST", "/models/m/edit")]
ADMIN += [("POST", "/models/m/run"), ("POST", "/compare"), ("GET", "/models/m/weight")]
ADMIN += [("GET", "/models/m/requests"), ("DELETE", "/models/m/requests")]
READS = [("POST", "/predict"), ("GET", "/models"), ("GET", "/models/m"), ("GET", "/devices")]
READS += [("GET", f"/v2/models/m{at}{part}") for at in ("", "/versions/1") for part in ("", "/config", "/ready")]
READS += [("GET", "/models/m/rollout")]
READS += [("GET", f"/v2/models{at}/stats") for at in ("", "/m", "/m/versions/1")]
READS += [("POST", "/v2/repository/index"), ("POST", "/v2/models/m/infer"), ("POST", "/v2/models/m/versions/1/infer")]
OPENAI = [("POST", "/v1/embeddings"), ("GET", "/v1/models"), ("GET", "/v1/models/m")]
RERANK = [("POST", "/v1/rerank"), ("POST", "/v2/rerank")]
KEYLESS = ["/access", "/healthz", "/readyz", "/metrics", "/v2", "/v2/health/live", "/v2/health/ready"]


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("keyed"), admin_key="old-admin,new-admin", predict_key="caller")
    assert server.http.post("/models/m", content=adding(1), headers=bearer("new-admin")).status_code == 201
    # There must have been a rollout, for its status to be read.
    admin = bearer("new-admin")
    server.http.post("/models/m?activate=false", content=adding(2), headers=admin)
    server.http.post("/models/m/rollout", json={"version": 2}, headers=admin)
    for path in ("/models/m/rollout", "/models/m:2"):
        server.http.delete(path, headers=admin).raise_for_status()
    yield server
    server.stop()
    assert "-admin" not in server.log


@pytest.mark.parametrize(("method", "path"), ADMIN + READS + RERANK)
def test_no_key_or_a_wrong_one_is_a_401(keyed, method, path):
    for headers in ({}, bearer("new-admi"), {"Authorization": "Basic new-admin"}, {"Authorization": b"Bearer \xff"}):
        reply = keyed.http.request(method, path, headers=headers)
        refusal(reply, 401, "invalid_key")
        assert reply.headers["www-authenticate"] == "Bearer"


@pytest.mark.parametrize(("method", "path"), OPENAI)
def test_openais_routes_need_a_key_too(keyed, method, path):
    reply = keyed.http.request(method, path, headers=bearer("calle"))
    assert (reply.status_code, reply.json()["error"]["code"]) == (401, "invalid_key")
    assert keyed.http.request(method, path, headers=bearer("caller")).status_code == (200 if method == "GET" else 400)


@pytest.mark.parametrize(("method", "path"), ADMIN)
def test_the_predict_key_is_no_admin_key(keyed, method, path):
    refusal(keyed.http.request(method, path, headers=bearer("caller")), 403, "admin_required")


@pytest.mark.parametrize("key", ["caller", "old-admin", "new-admin"])
def test_every_key_may_predict_and_read(keyed, key):
    def body(path):
        return {"inputs": [tensor("x", "FP32", [1])] if path.endswith("/infer") else [1]}

    replies = [keyed.http.request(method, path, json=body(path), headers=bearer(key)) for method, path in READS]
    assert [reply.status_code for reply in replies] == [200] * len(READS)


@pytest.mark.parametrize("path", [*KEYLESS, "/docs", "/openapi.json"])
def test_health_metrics_and_docs_need_no_key(keyed, path):
    assert keyed.http.get(path).status_code == 200


@pytest.mark.parametrize(
    ("key", "kind"), [(None, "none"), ("calle", "wrong"), ("caller", "predict"), ("old-admin", "admin")]
)
def test_a_callers_rights_are_exactly_the_refusals_that_it_would_get(keyed, key, kind):
    headers = bearer(key) if key else {}

    def refusal_of(method, path):
        reply = keyed.http.request(method, path, headers=headers)
        return reply.json() if reply.status_code in (401, 403) else None

    assert keyed.http.get("/access", headers=headers).json() == {
        "key": kind,
        "predict": refusal_of("GET", "/models"),
        "inspect": refusal_of("GET", "/models/none/graph"),
        "change": refusal_of("DELETE", "/models/none:1"),
    }


def test_these_tests_know_every_route_in_the_schema(keyed):
    def template(path):
        return re.sub(r"\{\w+\}|\b[ma1]\b", "_", path.partition("?")[0])

    paths = keyed.http.get("/openapi.json").json()["paths"]
    routes = {(method.upper(), template(path)) for path, methods in paths.items() for method in methods}
    keyless = [("GET", path) for path in KEYLESS]
    assert routes == {(method, template(path)) for method, path in ADMIN + READS + OPENAI + RERANK + keyless}


def test_a_key_in_the_wrong_place_opens_nothing_and_is_not_logged(start_server):
    key = "s3cret+" + "Zq/\\'%41=" * 12
    server = start_server(admin_key=key, predict_key="sh0rt")
    refusal(server.http.get("/models", params={"key": key, "access_token": "sh0rt"}), 401, "invalid_key")
    server.http.headers.update(bearer(key))
    for misplaced in (key, "sh0rt"):
        replies = [
            server.http.get(f"/{quote(misplaced, safe='')}"),
            server.http.get(f"/models/{misplaced}"),
            server.http.get(f"/{'x' * 280}/{misplaced}"),
            server.http.get("/nowhere", headers={"X-Request-Id": misplaced}),
            server.http.post(f"/predict?{misplaced}", json={}),
            server.http.post(f"/predict?model={misplaced}", json={}),
            server.http.post("/models/m", params={"device": misplaced}),
            server.predict(misplaced, [1]),
        ]
        assert all(reply.is_client_error for reply in replies)
    assert len(server.events("request failed")) == 17
    # An error that may quote an input is logged without its message.
    assert all("[key]" in str(event) for event in server.events("request failed")[1:] if "error" in event)
    assert not re.search("s3cret|Zq|sh0rt", server.log)


def test_the_admin_key_works_through_a_proxy(keyed):
    proxied = {"X-Forwarded-For": "192.0.2.1", "Host": "models.example", "Origin": "https://models.example"}
    assert keyed.http.get("/models/m/file", headers=bearer("old-admin") | proxied).text == adding(1)


@pytest.mark.parametrize(("method", "path"), ADMIN)
def test_without_a_key_a_proxy_closes_admin_routes(server, method, path):
    for header in ("Forwarded", "X-Forwarded-For", "X-Forwarded-Proto"):
        reply = server.http.request(method, path, headers={header: "x"})
        assert "ORTSERVE_ADMIN_KEY" in refusal(reply, 403, "admin_required")


def test_without_a_key_only_a_loopback_server_has_admin_routes():
    access = Access(Config(), on_loopback=False)
    access.require_predict({})
    with pytest.raises(Forbidden, match=r"loopback.*ORTSERVE_ADMIN_KEY"):
        access.require_admin(Requester({b"host": b"localhost"}, "1.1", None, None))


@pytest.mark.parametrize(("method", "path"), ADMIN)
def test_a_foreign_origin_is_refused_even_with_the_key(keyed, method, path):
    for origin in ("https://elsewhere.example", "null", "http://127.0.0.1:1", "http://["):
        reply = keyed.http.request(method, path, headers=bearer("new-admin") | {"Origin": origin})
        refusal(reply, 403, "foreign_origin")


def test_without_a_key_the_own_origin_must_be_a_loopback_name(server):
    def download(host):
        return server.http.get("/models/unheard-of/file", headers={"Host": host, "Origin": f"http://{host}"})

    for host in (f"127.0.0.1:{server.port}", "localhost:8000", "[::1]:8000"):
        refusal(download(host), 404, "model_not_found")
    refusal(download("localhost.elsewhere.example:8000"), 403, "foreign_host")


def test_a_read_only_server_answers_and_changes_nothing(start_server, tmp_path):
    (tmp_path / "m.onnxtxt").write_text(adding(1))
    server = start_server("m.onnxtxt", "--read-only")
    for method, path in CHANGES:
        refusal(server.http.request(method, path), 403, "read_only")
        refusal(server.http.request(method, path, headers={"X-Forwarded-For": "192.0.2.1"}), 403, "read_only")
    assert added(server, "m") == (1, 1)
    assert server.http.get("/models/m/file").text == adding(1)


def test_a_new_worker_keeps_the_keys_that_came_through_a_pipe(start_server):
    server = start_server(command=("bash", "-c", 'exec "$@" --config <(echo "predict_key: k")', "bash", *ORTSERVE))
    wait_until(lambda: server.events("worker ready"), "the first worker")
    os.kill(server.worker_pid, signal.SIGKILL)
    wait_until(lambda: len(server.events("worker ready")) == 2, "the next worker")
    refusal(server.http.get("/models"), 401, "invalid_key")
