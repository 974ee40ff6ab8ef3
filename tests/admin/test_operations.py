import http.client
import json
import re
import socket

import onnxruntime
import pytest

from tests.support.server import own_error, refusal

ROUTES = {
    "/models/{ref}/requests": {"get"},
    "/models/{name}/requests": {"delete"},
    **{path: {"post"} for path in ("/v1/embeddings", "/v1/rerank", "/v2/rerank")},
    "/v1/models": {"get"},
    "/v1/models/{ref}": {"get"},
    "/predict": {"post"},
    "/models": {"get"},
    "/models/{name}": {"post", "patch"},
    "/models/{ref}": {"get", "delete"},
    "/models/{ref}/file": {"get"},
    "/models/{name}/rollout": {"post", "get", "delete"},
    "/models/{name}/aliases/{alias}": {"put", "delete"},
    "/models/{name}/aliases/{alias}/check": {"post"},
    "/models/{ref}/graph": {"get"},
    "/models/{ref}/weight": {"get"},
    "/models/{ref}/edit": {"post"},
    "/models/{ref}/run": {"post"},
    "/compare": {"post"},
    "/healthz": {"get"},
    "/readyz": {"get"},
    "/access": {"get"},
    "/devices": {"get"},
    "/metrics": {"get"},
    "/v2": {"get"},
    "/v2/health/live": {"get"},
    "/v2/health/ready": {"get"},
    "/v2/models/stats": {"get"},
    "/v2/models/{name}/stats": {"get"},
    "/v2/models/{name}/versions/{version}/stats": {"get"},
    "/v2/models/{name}/infer": {"post"},
    "/v2/models/{name}/versions/{version}/infer": {"post"},
    "/v2/models/{name}": {"get"},
    "/v2/models/{name}/versions/{version}": {"get"},
    "/v2/models/{name}/config": {"get"},
    "/v2/models/{name}/versions/{version}/config": {"get"},
    "/v2/models/{name}/ready": {"get"},
    "/v2/models/{name}/versions/{version}/ready": {"get"},
    "/v2/repository/index": {"post"},
    "/v2/repository/models/{name}/load": {"post"},
    "/v2/repository/models/{name}/unload": {"post"},
}


@pytest.fixture(scope="module")
def schema(server):
    return server.http.get("/openapi.json").json()


def test_health_and_readiness(server):
    assert server.http.get("/healthz").json() == {"status": "ok"}
    assert server.http.get("/readyz").json() == {"status": "ready"}


def test_devices_lists_gpus_or_says_why_not(server):
    devices = server.http.get("/devices").json()
    assert devices["cpus"] >= 1
    assert devices["onnxruntime"] == onnxruntime.__version__
    assert devices["cuda_available"] == (devices["cuda_problem"] is None)
    assert devices["gpus"] or devices["cuda_problem"]


def test_the_docs_page_loads_only_from_the_server(server):
    page = server.http.get("/docs").text
    assets = re.findall(r'(?:src|href)="([^"]+)"', page)
    assert "://" not in page
    assert assets
    assert all(re.match("/[a-z]", asset) for asset in assets)
    assert {server.http.get(asset).status_code for asset in assets} == {200}


def test_the_schema_has_every_route_with_its_errors_and_an_example_body(schema):
    assert {path: set(methods) for path, methods in schema["paths"].items()} == ROUTES
    for methods in schema["paths"].values():
        for method, operation in methods.items():
            assert "Error" in operation["responses"]["4XX"]["content"]["application/json"]["schema"]["$ref"]
            if method in ("post", "put", "patch"):
                bodies = operation["requestBody"]["content"].values()
                assert any(body.keys() & {"example", "examples"} for body in bodies)


def test_every_reference_in_the_schema_resolves(schema):
    defined = {f"#/components/schemas/{name}" for name in schema["components"]["schemas"]}
    assert set(re.findall(r'"\$ref": "([^"]+)"', json.dumps(schema))) <= defined


def test_the_examples_of_upload_and_settings_work(server, schema):
    operations = schema["paths"]["/models/{name}"]
    server.publish("from-the-schema", operations["post"]["requestBody"]["content"]["text/plain"]["example"])
    for example in operations["patch"]["requestBody"]["content"]["application/json"]["examples"].values():
        settings = server.http.patch("/models/from-the-schema", json=example["value"]).json()["settings"]
        assert example["value"].items() <= settings.items()


@pytest.mark.parametrize("path", [*ROUTES, "/docs", "/nowhere"])
def test_every_route_echoes_the_request_id_and_keeps_the_error_form(server, path):
    for method in ("GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"):
        reply = server.http.request(method, re.sub("[{}]", "", path), headers={"X-Request-Id": f"{method} 7"})
        assert reply.headers.get_list("x-request-id") == [f"{method} 7"]
        assert reply.status_code < 500
        assert reply.is_success or own_error(path, reply.json()).keys() == {"error", "code"}


def test_an_error_is_logged_with_its_request_id(server):
    refusal(server.http.put("/healthz", headers={"X-Request-Id": "find-me"}), 405, "method_not_allowed")
    (event,) = [event for event in server.events("request failed") if event.get("request_id") == "find-me"]
    assert (event["status"], event["path"]) == (405, "/healthz")


@pytest.mark.parametrize("sent", [b"\x16\x03\x01\x02\x00", b"GET /healthz HTTP/1.1\r\nContent-Length: x\r\n\r\n"])
def test_what_is_not_http_gets_the_error_form_too(server, sent):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(sent)
        reply = http.client.HTTPResponse(connection)
        reply.begin()
        assert (reply.status, json.load(reply)["code"]) == (400, "invalid_http")


@pytest.mark.parametrize("path", ["/healthz", "/readyz"])
def test_probes_may_use_head(server, path):
    assert server.http.head(path).status_code == 200


def test_a_wrong_method_is_told_all_the_right_ones(server):
    assert server.http.put("/models/any").headers["allow"] == "DELETE, GET, PATCH, POST"
