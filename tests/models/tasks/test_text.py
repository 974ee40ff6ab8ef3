"""`text` to /predict, and a version's task over its life."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.support import text
from tests.support.server import refusal
from tests.support.text import TEXTS, bare_outputs, classifier_files, plain_files, publish, sentence_files, upload

ENCODER = text.model()


def send(server, model, texts, **fields):
    return server.http.post("/predict", json={"model": model, "text": texts, **fields})


def outputs(server, model, texts):
    reply = send(server, model, texts)
    assert reply.status_code == 200, reply.text
    return reply.json()["outputs"]


@pytest.fixture(scope="module")
def embedder(server):
    assert publish(server, "embedder", ENCODER, sentence_files("Normalize"))["task"] == "embed"
    return "embedder"


def test_texts_are_embedded_in_order_and_long_ones_are_reported(server, embedder):
    reply = send(server, embedder, TEXTS).json()
    assert (reply["outputs"].keys(), reply["truncated"]) == ({"embedding"}, [3])
    assert_allclose(reply["outputs"]["embedding"], text.unit_means(TEXTS), atol=1e-5)
    assert_allclose(outputs(server, embedder, TEXTS[0])["embedding"], text.unit_means(TEXTS[:1]), atol=1e-5)
    assert "more: 3;" in refusal(send(server, embedder, TEXTS, truncate=False), 422, "text_too_long")


def test_requests_larger_than_the_queue_are_answered_side_by_side(server):
    publish(server, "narrow", ENCODER, sentence_files("Normalize"), max_queue_rows=16)
    texts = [" ".join(np.random.default_rng(seed).choice(text.WORDS, seed % 12)) for seed in range(600)]
    with ThreadPoolExecutor(3) as threads:
        answers = list(threads.map(lambda start: outputs(server, "narrow", texts[start::3]), range(3)))
    for start, answer in enumerate(answers):
        assert_allclose(answer["embedding"], text.unit_means(texts[start::3]), atol=1e-5)


@pytest.mark.parametrize(
    ("texts", "status", "code"),
    [
        ([], 422, "invalid_request"),
        (["a", 3], 422, "invalid_request"),
        ([["a", "b"]], 422, "invalid_request"),
        (["a"] * 10_001, 413, "too_many_items"),
        ("a" * (2**20 + 1), 413, "text_too_large"),
    ],
    ids=["none", "number", "pair", "many", "unbroken"],
)
def test_bad_texts_are_refused(server, embedder, texts, status, code):
    refusal(send(server, embedder, texts), status, code)


def test_half_a_surrogate_pair_is_refused(server, embedder):
    refusal(server.http.post("/predict?model=embedder", content=rb'{"text": "a\ud800"}'), 422, "invalid_value")


def test_pooling_is_never_guessed_and_a_patch_sets_it_on_the_same_sessions(start_server):
    server = start_server()
    described = publish(server, "m", ENCODER, plain_files())
    assert "`pooling`" in described["warnings"][-1]
    assert "`pooling`" in refusal(send(server, "m", "a"), 422, "pooling_required")
    assert server.outputs("m", {"input_ids": [[2]], "attention_mask": [[1]], "token_type_ids": [[0]]})
    tokens, sizes = bare_outputs(ENCODER, TEXTS), [server.metric("ortserve_loaded_bytes")]
    for pooling, index in (("cls", 0), ("last", -1)):
        assert server.http.patch("/models/m", json={"pooling": pooling}).status_code == 200
        assert_allclose(outputs(server, "m", TEXTS)["embedding"], [each[index] for each in tokens], atol=1e-5)
        sizes.append(server.metric("ortserve_loaded_bytes"))
    # The tokenizer is counted, and no second copy of the model.
    assert sizes[0] < sizes[1] == sizes[2] < 1.5 * sizes[0] + 2**17
    server.http.patch("/models/m", json={"pooling": "mean", "normalize": True})
    assert "logits" in refusal(server.http.patch("/models/m", json={"task": "classify"}), 422, "invalid_setting")
    server.http.patch("/models/m", json={"task": "none"})
    refusal(send(server, "m", "a"), 422, "no_task")
    server.stop()
    server = start_server()
    assert [server.http.get("/models/m:4").json()[key] for key in ("task", "loaded")] == ["embed", False]
    assert_allclose(outputs(server, "m:4", TEXTS)["embedding"], text.unit_means(TEXTS), atol=1e-5)


def test_a_pooling_that_contradicts_the_files_is_warned_of(server):
    assert (
        "the files state 'mean'" in publish(server, "other", ENCODER, sentence_files(), pooling="cls")["warnings"][-1]
    )


def test_embeddings_that_no_file_normalizes_are_warned_of(server):
    assert "not normalized" in publish(server, "plain", ENCODER, plain_files(), pooling="mean")["warnings"][-1]
    assert "normalized" not in str(server.http.patch("/models/plain", json={"normalize": False}).json()["warnings"])


def test_the_length_is_read_under_an_older_file_name(server):
    publish(server, "older", ENCODER, sentence_files() | {"sentence_roberta_config.json": {"max_seq_length": 4}})
    assert send(server, "older", ["the cat", "the cat sat"]).json()["truncated"] == [1]


def test_a_default_pooling_overrules_the_files_only_once_a_version_states_it(start_server):
    server, tokens = start_server(pooling="cls"), bare_outputs(ENCODER, TEXTS)
    publish(server, "silent", ENCODER, plain_files())
    for name in ("patched", "pushed"):
        assert "is not used" in publish(server, name, ENCODER, sentence_files())["warnings"][-1]
    server.http.patch("/models/patched", json={"pooling": "cls"})
    publish(server, "pushed", ENCODER, sentence_files(), pooling="cls")
    assert_allclose(outputs(server, "patched:1", TEXTS)["embedding"], [each.mean(0) for each in tokens], atol=1e-5)
    for name in ("silent", "patched", "pushed"):
        assert_allclose(outputs(server, name, TEXTS)["embedding"], [each[0] for each in tokens], atol=1e-5)


def test_a_default_prompt_is_added_and_can_be_left_out_of_the_pooling(server):
    files = sentence_files(pooling_mode=["max", "mean"], include_prompt=False)
    files["config_sentence_transformers.json"] = {"prompts": {"q": "query: "}, "default_prompt_name": "q"}
    publish(server, "prompted", ENCODER, files)
    own = [each[3:] for each in bare_outputs(ENCODER, [f"query: {each}" for each in TEXTS])]
    expected = [[*each.max(axis=0), *each.mean(axis=0)] for each in own]
    assert_allclose(outputs(server, "prompted", TEXTS)["embedding"], expected, atol=1e-5)


def test_a_module_is_refused_by_name_unless_the_export_has_run_it(server):
    assert "Dense" in refusal(upload(server, "dense", ENCODER, sentence_files("Dense")), 422, "unsupported_module")
    publish(server, "dense", whole := text.model("sentence_embedding"), sentence_files("Dense"))
    assert_allclose(outputs(server, "dense", TEXTS)["embedding"], bare_outputs(whole, TEXTS), atol=1e-5)
    refusal(server.http.patch("/models/dense", json={"pooling": "cls"}), 422, "invalid_setting")


@pytest.mark.parametrize(
    ("problem_type", "activation"),
    [
        (None, lambda logits: np.exp(logits) / np.exp(logits).sum()),
        ("multi_label_classification", lambda logits: 1 / (1 + np.exp(-logits))),
        ("regression", lambda logits: logits),
    ],
)
def test_texts_and_pairs_are_classified_as_the_problem_type_says(server, problem_type, activation):
    proto, labels, name = text.model("logits", 3), ("low", "mid", "high"), f"classifier-{problem_type}"
    publish(server, name, proto, classifier_files(*labels, problem_type=problem_type))
    answer = outputs(server, name, texts := [*TEXTS, ["a cat", "the dog"]])
    for label, scores, logits in zip(answer["label"], answer["scores"], bare_outputs(proto, texts), strict=True):
        assert label == labels[logits.argmax()]
        assert scores == pytest.approx(dict(zip(labels, activation(logits), strict=True)), abs=1e-5)
    refusal(server.http.patch(f"/models/{name}", json={"pooling": "mean"}), 422, "invalid_setting")


@pytest.mark.parametrize(
    ("proto", "files", "cause"),
    [
        (ENCODER, sentence_files() | {"tokenizer.json": b"{"}, "tokenizer.json cannot be used"),
        (ENCODER, sentence_files() | {"config.json": {"architectures": 3}}, "'architectures'"),
        (ENCODER, sentence_files(pooling_mode="median"), "'pooling_mode'"),
        (ENCODER, plain_files() | {"modules.JSON": []}, "under the name 'modules.json'"),
        (text.model(words=len(text.VOCABULARY) - 1), sentence_files(), "the model fails on"),
        (text.model("logits", 3), classifier_files("no", "yes"), "'id2label'"),
    ],
    ids=["tokenizer", "config", "pooling", "case", "vocabulary", "labels"],
)
def test_files_that_cannot_work_refuse_the_upload(server, proto, files, cause):
    assert cause in refusal(upload(server, "broken", proto, files), 422, "invalid_assets")
    assert server.http.get("/models/broken").status_code == 404


def test_another_architecture_is_served_for_inputs(server):
    assert publish(server, "masked", text.model("logits"), plain_files("BertForMaskedLM"))["task"] is None
    assert "BertForMaskedLM" in refusal(send(server, "masked", "a"), 422, "no_task")


def test_an_upload_may_not_take_the_task_away_unasked(server, embedder):
    assert "loses the task embed" in refusal(upload(server, embedder, ENCODER, plain_files()), 409, "breaking_change")
    publish(server, "scorer", proto := text.model("logits", 1), classifier_files("score"))
    reply = upload(server, "scorer", proto, classifier_files("score", problem_type="regression"))
    assert "from rerank to classify" in refusal(reply, 409, "breaking_change")
