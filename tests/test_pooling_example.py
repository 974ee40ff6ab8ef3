"""The example in docs/editing.md, command by command, while the server is under load."""

import itertools
import re
import shlex
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from tests.cli.support import Command, printed
from tests.support import minilm
from tests.support.models import bare_session
from tests.support.server import ROOT, wait_until

CALLERS = 4


def padded(feeds, length=32):
    return {name: np.pad(value, ((0, 0), (0, length - value.shape[1]))) for name, value in feeds.items()}


def pooled(tokens, mask):
    mean = (tokens * mask[..., None]).sum(axis=1) / mask.sum(axis=1, keepdims=True)
    return mean / np.linalg.norm(mean, axis=1, keepdims=True)


def test_pooling_is_added_promoted_and_rolled_back_with_no_failed_request(start_server):
    file, server = minilm.download("onnx/model.onnx"), start_server()
    requests, session = [padded(feeds) for feeds in minilm.encoded_sentences()[:12]], bare_session(Path(file))
    tokens = [session.run(None, feeds)[0] for feeds in requests]
    expected = {
        1: [{"last_hidden_state": each} for each in tokens],
        2: [
            {"sentence_embedding": pooled(each, feeds["attention_mask"])}
            for each, feeds in zip(tokens, requests, strict=True)
        ],
    }
    versions, is_over = [], threading.Event()

    def call_until_over():
        for index in itertools.cycle(range(len(requests))):
            reply = server.predict("minilm", {name: value.tolist() for name, value in requests[index].items()})
            assert reply.status_code == 200, reply.text
            answer = reply.json()
            ((name, value),) = expected[answer["version"]][index].items()
            np.testing.assert_allclose(answer["outputs"][name], value, atol=1e-4)
            versions.append(answer["version"])
            if is_over.wait(0.05):
                return

    example = (ROOT / "docs/editing.md").read_text().partition("## Example")[2].partition("\n## ")[0]
    push, *changes = (shlex.split(line, comments=True) for line in re.findall(r"^ortserve (.*)", example, re.MULTILINE))
    ortserve = Command(ROOT, server.url)
    printed(ortserve(*push[:-1], file))
    with ThreadPoolExecutor(CALLERS) as pool:
        callers = [pool.submit(call_until_over) for _ in range(CALLERS)]
        try:
            for command, live in zip(changes, (1, 2, 1), strict=True):
                printed(ortserve(*command))
                enough = len(versions) + 40
                wait_until(lambda: len(versions) > enough or any(c.done() for c in callers), "answers")  # noqa: B023
                assert set(versions[-10:]) == {live}
        finally:
            is_over.set()
            for caller in callers:
                caller.result()
    assert server.http.get("/models/minilm:2").json()["batching"]["mergeable"]
