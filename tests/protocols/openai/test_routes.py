"""/v1/embeddings and /v1/models with OpenAI's own client, and reranking."""

import numpy as np
import openai
import pytest
from numpy.testing import assert_allclose

from tests.support import text
from tests.support.server import Server, refusal
from tests.support.text import TEXTS

KEY = "k" * 32
SCORER = text.model("logits", 1)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("keyed"), admin_key=KEY, predict_key="p" * 32)
    try:
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        text.publish(server, "embedder", text.model(), text.sentence_files("Normalize"))
        text.publish(server, "reranker", SCORER, text.classifier_files("LABEL_0"))
        yield server
    finally:
        server.stop()


@pytest.fixture(scope="module")
def client(server):
    http = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0, http_client=http) as client:
        yield client


def embed(client, given, **options):
    return [each.embedding for each in client.embeddings.create(model="embedder", input=given, **options).data]


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_embeddings_and_usage(client, options):
    reply = client.embeddings.create(model="embedder", input=TEXTS, user="someone", **options)
    assert_allclose([each.embedding for each in reply.data], text.unit_means(TEXTS), atol=1e-5)
    assert [each.index for each in reply.data] == [0, 1, 2, 3, 4]
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(len(text.encode(each)) for each in TEXTS)
    assert (reply.model, reply.truncated) == ("embedder", [3])


def test_token_arrays_are_embedded_and_cut_like_their_texts(client):
    arrays = [text.encode(each, most=100).ids for each in TEXTS]
    assert_allclose(embed(client, arrays), text.unit_means(TEXTS), atol=1e-5)
    assert_allclose(embed(client, arrays[0]), text.unit_means(TEXTS[:1]), atol=1e-5)


def test_fewer_dimensions_keep_the_length_of_one(client):
    first = text.unit_means(TEXTS)[:, :3]
    assert_allclose(embed(client, TEXTS, dimensions=3), first / np.linalg.norm(first, axis=1)[:, None], atol=1e-5)


@pytest.mark.parametrize(
    ("fields", "kind", "code"),
    [
        ({"model": "absent"}, openai.NotFoundError, "model_not_found"),
        ({"model": "reranker"}, openai.BadRequestError, "wrong_task"),
        ({"input": []}, openai.BadRequestError, "invalid_request"),
        ({"input": [[]]}, openai.BadRequestError, "invalid_request"),
        ({"input": [2, 2**70]}, openai.BadRequestError, "invalid_request"),
        ({"input": [2, -1]}, openai.BadRequestError, "invalid_value"),
        ({"dimensions": 9}, openai.BadRequestError, "invalid_request"),
        ({"dimensions": 0}, openai.BadRequestError, "invalid_request"),
        ({"extra_body": {"dimension": 2}}, openai.BadRequestError, "invalid_request"),
        ({"input": TEXTS, "extra_body": {"truncate": False}}, openai.UnprocessableEntityError, "text_too_long"),
        ({"extra_headers": {"Authorization": "Bearer wrong"}}, openai.AuthenticationError, "invalid_key"),
    ],
)
def test_errors_are_the_clients_own(client, fields, kind, code):
    headers = {"X-Request-Id": "mine", **fields.get("extra_headers", {})}
    with pytest.raises(kind) as raised:
        client.embeddings.create(**{"model": "embedder", "input": "a"} | fields | {"extra_headers": headers})
    assert (raised.value.code, raised.value.request_id) == (code, "mine")


def test_models_are_listed(client):
    assert [each.id for each in client.models.list()] == ["embedder", "reranker"]
    assert client.models.retrieve("embedder:1").created > 0
    with pytest.raises(openai.NotFoundError) as raised:
        client.models.retrieve("absent")
    assert raised.value.code == "model_not_found"
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


def test_a_large_body_is_answered_and_counted_once(server, client):
    before = server.metric("ortserve_requests_total", model="embedder")
    assert_allclose(embed(client, ["the cat " * 100_000]), text.unit_means(["the cat " * 9]), atol=1e-5)
    assert server.metric("ortserve_requests_total", model="embedder") == before + 1


def scores_of(documents):
    return 1 / (1 + np.exp(-np.ravel(text.bare_outputs(SCORER, [("a cat", each) for each in documents]))))


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank"])
def test_documents_are_ranked_best_first(server, path):
    body, scores = {"model": "reranker", "query": "a cat"}, scores_of(TEXTS)
    reply = server.http.post(path, json=body | {"documents": TEXTS}).json()
    expected = [{"index": i, "relevance_score": pytest.approx(scores[i], abs=1e-5)} for i in np.argsort(-scores)]
    assert (reply["results"], reply["truncated"]) == (expected, [3])
    body |= {"documents": [{"text": each} for each in TEXTS], "top_n": 2, "return_documents": True}
    with_texts = [each | {"document": {"text": TEXTS[each["index"]]}} for each in expected[:2]]
    assert server.http.post(path, json=body).json()["results"] == with_texts
    assert "item 1" in refusal(server.http.post(path, json=body | {"documents": ["a", {}]}), 422, "invalid_request")


def test_a_document_can_be_cut_shorter_and_predict_takes_pairs(server):
    body = {"model": "reranker", "query": "a cat", "documents": ["the dog ran far"], "max_tokens_per_doc": 2}
    (result,) = server.http.post("/v2/rerank", json=body).json()["results"]
    reply = server.http.post("/predict", json={"model": "reranker", "text": [["a cat", "the dog"]]}).json()
    assert_allclose([result["relevance_score"], *reply["outputs"]["score"]], scores_of(["the dog"] * 2), atol=1e-5)
