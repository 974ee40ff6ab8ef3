"""docs/examples.md as it is written, against the libraries that the models come from."""

import runpy
from contextlib import chdir

import numpy as np
import pytest

from tests.support import minilm
from tests.support.manual import Terminal, commands, section
from tests.support.models import bare_session
from tests.support.server import ROOT

PAGE = "docs/examples.md"


@pytest.fixture
def terminal(tmp_path):
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    # pip may only find that the locked packages are what the page asks for, and the hub's client may only download.
    switches = ["PIP_NO_INDEX", "PIP_DRY_RUN", "HF_HUB_DISABLE_UPDATE_CHECK", "HF_HUB_DISABLE_TELEMETRY"]
    with Terminal(tmp_path, **dict.fromkeys(switches, "1"), PYTHONPATH=str(ROOT / "build/torch")) as terminal:
        ((serve, _),) = commands(section(PAGE))
        terminal.serve(serve)
        yield terminal


def batching(terminal, model):
    return terminal.server.http.get(f"/models/{model}").json()["batching"]


def test_the_scikit_learn_example_answers_as_its_pipeline(terminal):
    terminal.follow(section(PAGE, "scikit-learn"))
    with chdir(terminal.folder):
        script = runpy.run_path("train.py")
    pipeline, rows = script["pipeline"], script["X"]
    answer = terminal.server.outputs("flowers", rows.tolist())
    assert answer["label"] == pipeline.predict(rows).tolist()
    np.testing.assert_allclose(answer["probabilities"], pipeline.predict_proba(rows), atol=1e-4)
    assert batching(terminal, "flowers")["mergeable"]


@pytest.mark.installs
def test_the_pytorch_example_answers_as_its_network(terminal):
    terminal.follow(section(PAGE, "PyTorch"))
    answer, expected = (np.load(terminal.folder / name)["logits"] for name in ("answer.npz", "expected.npz"))
    assert answer.shape == (5, 10)
    np.testing.assert_allclose(answer, expected, atol=1e-4)
    assert (terminal.folder / "digits.onnx.data").is_file()
    assert batching(terminal, "digits")["mergeable"]


ATTENTION = """
import torch


class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(50, 8)

    def forward(self, ids, mask):
        rows, positions = (torch.arange(size) for size in ids.shape)
        allowed = mask.bool()[rows[:, None, None, None], positions[None, None, None, :]]
        x = self.table(ids).unflatten(2, (2, 4)).transpose(1, 2)
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, allowed).transpose(1, 2).flatten(2)


inputs = torch.randint(50, (2, 9)), torch.ones(2, 9, dtype=torch.int64)
shapes = [{0: "batch", 1: "sequence"}] * 2
torch.onnx.export(Attention().eval(), inputs, "attention.onnx", dynamic_shapes=shapes, external_data=False)
"""


@pytest.mark.installs
def test_attention_as_pytorch_exports_it_is_paddable(terminal):
    (terminal.folder / "attention.py").write_text(ATTENTION)
    terminal.type("python attention.py")
    terminal.type("ortserve push attention attention.onnx")
    found = batching(terminal, "attention")
    assert found["paddable"], found["reason"]


def test_the_hugging_face_example_answers_as_onnxruntime_with_pooling_in_numpy(terminal):
    session = bare_session(ROOT / minilm.download("onnx/model.onnx"))
    terminal.follow(section(PAGE, "Hugging Face"))
    with chdir(terminal.folder):
        embed = runpy.run_path("similar.py")["embed"]
    for embedding, feeds in zip(embed(minilm.SENTENCES), minilm.encoded_sentences(), strict=True):
        mean = session.run(None, feeds)[0][0].mean(axis=0)
        np.testing.assert_allclose(embedding, mean / np.linalg.norm(mean), atol=1e-4)
    assert batching(terminal, "minilm")["paddable"]
