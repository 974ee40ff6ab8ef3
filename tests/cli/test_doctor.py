import os
from importlib.metadata import version

import pytest

from service.cli.doctor import examine_devices
from service.runtime.onnxruntime_sessions import OrtRuntime
from service.runtime.session import Fault, Gpu, Hardware, SessionError
from tests.cli.support import printed
from tests.support.server import ROOT

CARD = Gpu(0, "Test card", "GPU-0", 1024, "9.0")
PROVEN = "gave the right answer"


def findings(text):
    return dict(line.split(maxsplit=1) for line in text.splitlines())


def test_a_machine_without_a_card_is_healthy(offline):
    found = findings(printed(offline("doctor", CUDA_VISIBLE_DEVICES="")))
    assert (found["ortserve"], found["onnx"]) == (version("ortserve"), version("onnx"))
    assert PROVEN in found["cpu"]
    assert "no CUDA device is visible" in found["CUDA"]


@pytest.mark.gpu
def test_each_card_is_proven(offline):
    assert PROVEN in findings(printed(offline("doctor")))["cuda:0"]


def test_both_wheels_are_a_problem(offline, tmp_path):
    for name in ("onnxruntime", "onnxruntime_gpu"):
        (record := tmp_path / f"{name}-1.32.0.dist-info").mkdir()
        (record / "METADATA").write_text(f"Name: {name}\nVersion: 1.32.0\n")
    result = offline("doctor")
    assert result.returncode == 1
    assert "both onnxruntime wheels" in findings(result.stdout.decode())["packages"]


def test_an_onnxruntime_whose_files_are_gone_is_explained(offline, tmp_path):
    (package := tmp_path / "site" / "onnxruntime").mkdir(parents=True)
    (package / "__init__.py").touch()
    result = offline("doctor", PYTHONPATH=os.pathsep.join(map(str, (package.parent, ROOT))))
    assert (result.returncode, result.stderr) == (1, b"")
    assert "cannot be imported" in findings(result.stdout.decode())["packages"]


class FaultyCard(OrtRuntime):
    """A card whose sessions are the CPU's, spoilt in one way."""

    def __init__(self, spoil=None, cuda_problem=None):
        self.hardware = Hardware(1, (CARD,), cuda_problem, "13.0")
        self._spoil = spoil

    def open_gpu(self, model, gpu, memory_mb, tf32):
        session = self.open_cpu(model, 1)
        self._spoil(session)
        return session


def lack_cudnn(session):
    def run(outputs, feeds):
        raise SessionError(Fault.DRIVER_ERROR, "cuDNN is unavailable")

    session.run = run


def answer_wrongly(session):
    run = session.run
    session.run = lambda outputs, feeds: [run(outputs, feeds)[0] * 1.01]


def leave_all_to_the_cpu(session):
    session.operators_by_device = {"cpu": ["MatMul", "Conv"]}
    session.device = CARD.device


@pytest.mark.parametrize(
    ("runtime", "subject", "cause"),
    [
        (FaultyCard(lack_cudnn), "cuda:0", "cuDNN is unavailable"),
        (FaultyCard(answer_wrongly), "cuda:0", "differs"),
        (FaultyCard(leave_all_to_the_cpu), "cuda:0", "MatMul, Conv on the CPU"),
        (FaultyCard(cuda_problem="the driver is too old"), "CUDA", "the driver is too old"),
    ],
)
def test_a_card_that_cannot_serve_is_a_problem(runtime, subject, cause):
    (problem,) = [finding for finding in examine_devices(runtime) if finding.is_problem]
    assert problem.subject == subject
    assert cause in problem.text
