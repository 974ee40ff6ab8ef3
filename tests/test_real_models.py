"""Real models behind a real server, under 32 concurrent clients."""

import io
from pathlib import Path

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from skl2onnx import to_onnx
from sklearn.datasets import load_diabetes, load_iris, load_wine
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression

from tests.support.load import concurrently, runs_and_rows
from tests.support.minilm import download, encoded_sentences
from tests.support.models import bare_session
from tests.support.server import ROOT


def embed_all(server, name, file):
    """Checks every sentence against bare onnxruntime, and gives the description and the number of requests."""
    path = Path(download(file))
    description = server.publish(name, path.read_bytes())
    sentences = encoded_sentences()
    assert len({feeds["input_ids"].shape[1] for feeds in sentences}) > 8
    bare = bare_session(path)
    expected = [bare.run(None, feeds)[0] for feeds in sentences]

    def embed(index):
        inputs = {key: value.tolist() for key, value in sentences[index].items()}
        found = server.outputs(name, inputs)["last_hidden_state"]
        np.testing.assert_allclose(found, expected[index], rtol=0, atol=1e-4)

    indices = list(range(len(sentences))) * 8
    concurrently(embed, indices)
    return description, len(indices)


def test_minilm_is_merged_and_equals_bare_onnxruntime(server):
    description, requests = embed_all(server, "minilm", "onnx/model.onnx")
    assert description["batching"]["mergeable"]
    runs, rows = runs_and_rows(server, "minilm")
    assert runs < rows == requests


def test_quantized_minilm_is_never_merged_and_is_as_right(server):
    description, requests = embed_all(server, "minilm-quantized", "onnx/model_quantized.onnx")
    assert not description["batching"]["mergeable"]
    assert "DynamicQuantizeLinear" in description["batching"]["reason"]
    assert runs_and_rows(server, "minilm-quantized") == (requests, requests)


def test_a_forest_gives_exactly_scikit_learns_labels(server):
    features, classes = load_wine(return_X_y=True)
    features, labels = features.astype(np.float32), np.array([2, 5, 9])[classes]
    forest = RandomForestClassifier(100, max_depth=8, random_state=0).fit(features[::2], labels[::2])
    assert server.publish("forest", to_onnx(forest, features[:1]), max_wait_ms=5)["batching"]["mergeable"]

    answers = concurrently(lambda row: server.outputs("forest", [row.tolist()]), features)

    assert [answer["output_label"][0] for answer in answers] == forest.predict(features).tolist()
    scores = [[answer["output_probability"][0][label] for label in "259"] for answer in answers]
    np.testing.assert_allclose(scores, forest.predict_proba(features), atol=1e-5)
    runs, rows = runs_and_rows(server, "forest")
    assert runs < rows == len(features)
    assert server.outputs("forest", features.tolist())["output_label"] == forest.predict(features).tolist()


@pytest.mark.parametrize("device", ["auto", "cpu"])
def test_a_linear_regression_agrees_with_the_reference_evaluator(server, device):
    features, targets = load_diabetes(return_X_y=True)
    features = features.astype(np.float32)
    model = to_onnx(LinearRegression().fit(features, targets), features[:1])
    server.publish(f"regression-{device}", model, device=device)

    answers = concurrently(lambda row: server.outputs(f"regression-{device}", row.tolist())["variable"][0], features)

    np.testing.assert_allclose(answers, ReferenceEvaluator(model).run(None, {"X": features})[0], rtol=0, atol=1e-3)


def test_the_example_model_knows_its_irises(server):
    features, species = load_iris(return_X_y=True)
    server.publish("example", (ROOT / "docs/examples/iris.onnxtxt").read_bytes())
    file = io.BytesIO()
    np.save(file, features)
    reply = server.http.post(
        "/predict?model=example", content=file.getvalue(), headers={"Content-Type": "application/x-npy"}
    )
    assert (reply.json()["outputs"]["label"] == species).mean() > 0.95
