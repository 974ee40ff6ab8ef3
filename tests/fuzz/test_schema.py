"""schemathesis, on every route of the schema that the server itself gives."""

import pytest
import schemathesis
from hypothesis import given
from hypothesis import strategies as st
from schemathesis import GenerationMode

from tests.support.fuzzing import fuzzing, require_no_bug
from tests.support.models import adding
from tests.support.server import PATIENCE_SECONDS, own_error

# A valid request to one of these starts a child process.
COSTLY = ("/graph", "/weight", "/edit", "/run", "/compare")
METHODS = {
    "/predict": "post",
    "/models": "get",
    "/models/{name}": "post patch",
    "/models/{ref}": "get delete",
    "/models/{ref}/file": "get",
    "/models/{name}/aliases/{alias}": "put delete",
    "/models/{name}/aliases/{alias}/check": "post",
    "/models/{ref}/graph": "get",
    "/models/{ref}/weight": "get",
    "/models/{ref}/edit": "post",
    "/models/{ref}/run": "post",
    "/models/{name}/rollout": "post get delete",
    "/models/{ref}/requests": "get",
    "/models/{name}/requests": "delete",
    "/compare": "post",
    **dict.fromkeys(("/v1/embeddings", "/v1/rerank", "/v2/rerank"), "post"),
    "/v1/models": "get",
    "/v1/models/{ref}": "get",
    "/v2": "get",
    "/v2/health/live": "get",
    "/v2/health/ready": "get",
    "/v2/models/stats": "get",
    "/v2/models/{name}/stats": "get",
    "/v2/models/{name}/versions/{version}/stats": "get",
    "/v2/models/{name}/infer": "post",
    "/v2/models/{name}/versions/{version}/infer": "post",
    "/v2/models/{name}": "get",
    "/v2/models/{name}/versions/{version}": "get",
    "/v2/models/{name}/config": "get",
    "/v2/models/{name}/versions/{version}/config": "get",
    "/v2/models/{name}/ready": "get",
    "/v2/models/{name}/versions/{version}/ready": "get",
    "/v2/repository/index": "post",
    "/v2/repository/models/{name}/load": "post",
    "/v2/repository/models/{name}/unload": "post",
    **dict.fromkeys(("/healthz", "/readyz", "/access", "/devices", "/metrics"), "get"),
}
ROUTES = [(path, method) for path, methods in METHODS.items() for method in methods.split()]


@pytest.fixture(scope="module")
def schema(target):
    document = target.http.get("/openapi.json").json()
    assert set(ROUTES) == {(path, method) for path, methods in document["paths"].items() for method in methods}
    for media_type in ("application/x-npy", "application/x-npz"):
        schemathesis.serializer.alias(media_type, "application/octet-stream")
    return schemathesis.openapi.from_dict(document)


@pytest.mark.parametrize(("path", "method"), ROUTES)
def test_no_generated_request_meets_a_bug(target, schema, path, method):
    operation = schema[path][method]
    if target.http.get("/models/spare").status_code == 404:
        target.publish("spare", adding(1))
    has_input = "{" in path or method == "post"
    modes = list(GenerationMode) if has_input else [GenerationMode.POSITIVE]
    cases = st.one_of([operation.as_strategy(generation_mode=mode) for mode in modes])
    is_costly = path.endswith(COSTLY) or (path, method) == ("/models/{name}", "post")

    @fuzzing(0.1 if is_costly else 0.5)
    @given(cases, st.sampled_from(["spare", "spare:1", None]))
    def check(case, ref):
        # A made-up name would nearly always end at the 404.
        if ref is not None:
            known = {"ref": ref, "name": "spare", "version": "1"}
            case.path_parameters = {key: known.get(key, value) for key, value in (case.path_parameters or {}).items()}
            for side in ("a", "b") if path == "/compare" and isinstance(case.body, dict) else ():
                if isinstance(case.body.get(side), dict):
                    case.body[side]["model"] = ref
        reply = case.call(base_url=target.url, timeout=PATIENCE_SECONDS, proxies={"all": None, "http": None})
        require_no_bug(reply.status_code, reply.headers, lambda: own_error(path, reply.json()))

    check()
