"""A server with concurrent callers answers as sentence-transformers and transformers do."""

import base64
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from tests.libraries.cases import QUERIES, REAL, SMALL, TEXTS
from tests.support import pictures
from tests.support.server import ORTSERVE, clean_environment

TEXT_TOLERANCE, IMAGE_TOLERANCE = 1e-4, 1e-3
CALLERS = 12


def models(task):
    marked = ((SMALL, pytest.mark.installs), (REAL, pytest.mark.pretrained))
    found = [pytest.param(name, marks=mark) for group, mark in marked for name in group if group[name].task == task]
    return pytest.mark.parametrize("model", found)


@pytest.fixture
def expected(model, reference, server):
    """The library's answers, once the server has the folder from which it gave them."""
    command = [*ORTSERVE, "push", model, reference.models / model, "--url", server.url]
    pushed = subprocess.run(command, env=clean_environment(), capture_output=True, text=True)
    assert pushed.returncode == 0, pushed.stderr
    return json.loads((reference.answers / f"{model}.json").read_text())


def post(server, path, **body):
    reply = server.http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def concurrently(ask, count):
    """Asks for all the inputs together and for each alone, at once. Gives each request's positions and its reply."""
    requests = [list(range(count)), *([index] for index in range(count))]
    with ThreadPoolExecutor(CALLERS) as callers:
        return list(zip(requests, callers.map(ask, requests), strict=True))


def assert_close(model, pairs, tolerance):
    """Each of `pairs` is the name of an input, the answer, and the library's."""
    assert all(np.shape(found) == np.shape(wanted) for _, found, wanted in pairs)
    differences = [(name, float(np.abs(np.subtract(found, wanted)).max())) for name, found, wanted in pairs]
    print(f"\n{model}: the largest difference is {max(size for _, size in differences):.1e}")
    assert {name: size for name, size in differences if not size <= tolerance} == {}


def assert_classes(model, replies, expected, names, tolerance):
    pairs = []
    for positions, reply in replies:
        outputs = reply["outputs"]
        for index, label, scores in zip(positions, outputs["label"], outputs["scores"], strict=True):
            # Of two classes with the same label, the better one counts.
            wanted = dict(reversed(expected[index]))
            assert scores.keys() == wanted.keys()
            assert wanted[label] >= max(wanted.values()) - tolerance
            pairs.append((names[index], [scores[each] for each in wanted], list(wanted.values())))
    assert_close(model, pairs, tolerance)


def ask_for_texts(server, model):
    return concurrently(lambda some: post(server, "/predict", model=model, text=[TEXTS[at] for at in some]), len(TEXTS))


@models("embed")
def test_embeddings(server, model, expected):
    pairs = []
    for positions, reply in ask_for_texts(server, model):
        assert [positions[at] for at in reply.get("truncated", [])] == [
            index for index in positions if index in expected["truncated"]
        ]
        found = zip(positions, reply["outputs"]["embedding"], strict=True)
        pairs += [(TEXTS[index][:40], embedding, expected["embedding"][index]) for index, embedding in found]
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        reply = client.embeddings.create(model=model, input=TEXTS[1:])
    assert reply.usage.prompt_tokens == sum(expected["tokens"][1:])
    pairs.append(("OpenAI's client", [each.embedding for each in reply.data], expected["embedding"][1:]))
    assert_close(model, pairs, TEXT_TOLERANCE)


@models("rerank")
def test_reranking(server, model, expected):
    pairs = []
    for query, wanted in zip(QUERIES, expected, strict=True):

        def ask(positions, query=query):
            return post(server, "/v1/rerank", model=model, query=query, documents=[TEXTS[at] for at in positions])

        for positions, reply in concurrently(ask, len(TEXTS)):
            scores = {positions[each["index"]]: each["relevance_score"] for each in reply["results"]}
            assert sorted(scores) == positions
            assert list(scores.values()) == sorted(scores.values(), reverse=True)
            pairs += [((query[:20], TEXTS[index][:20]), score, wanted[index]) for index, score in scores.items()]
    assert_close(model, pairs, TEXT_TOLERANCE)


@models("classify")
def test_classes_of_texts(server, model, expected):
    assert_classes(model, ask_for_texts(server, model), expected, [text[:40] for text in TEXTS], TEXT_TOLERANCE)


@models("classify_image")
def test_classes_of_images(server, model, expected):
    files = pictures.files()
    encoded = [base64.b64encode(data).decode() for data in files.values()]

    def ask(positions):
        return post(server, "/predict", model=model, images=[encoded[at] for at in positions])

    assert_classes(model, concurrently(ask, len(files)), expected, list(files), IMAGE_TOLERANCE)
