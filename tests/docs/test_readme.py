"""The README's commands, as they are written. tests/deploy covers those of Docker."""

import json
import re
import sys

import numpy as np
import onnx
import pytest

from tests.support import minilm
from tests.support.manual import Terminal, commands, section
from tests.support.models import bare_session, parse
from tests.support.server import ROOT


def test_the_first_screen_gets_the_answer_that_it_shows(tmp_path):
    (serve, _), (sentence, shown), (row, answer), (test, _) = commands(section("README.md"))
    session = bare_session(ROOT / minilm.download("onnx/model.onnx"))
    with Terminal(tmp_path) as terminal:
        terminal.serve(serve, cwd=ROOT)
        terminal.type(row, answer)
        reply = terminal.type(sentence)
        assert re.sub(r"\[\[.*\]\]", "[[...]]", reply) == shown.strip()
        (feeds,) = minilm.encoded_sentences([json.loads(sentence.split("'")[1])["text"]])
        mean = session.run(None, feeds)[0][0].mean(axis=0)
        np.testing.assert_allclose(json.loads(reply)["outputs"]["embedding"], [mean / np.linalg.norm(mean)], atol=1e-4)
        assert "pytest" in terminal.type(f"{test} --dry-run", cwd=ROOT)


def save_models(folder):
    for name, factor in (("model", 2), ("better", 3)):
        model = parse(f"g (float[1, 2] x) => (float[1, 2] y) <float k = {{{factor}}}> {{ y = Mul (x, k) }}")
        onnx.save(model, folder / f"{name}.onnx")
    np.save(folder / "input.npy", np.float32([[1, 2]]))


@pytest.mark.installs
def test_a_fresh_install_takes_a_model_from_upload_to_rollback(tmp_path):
    (install, _), (doctor, _), (serve, _), *while_serving = commands(section("README.md", "Your own models"))
    save_models(tmp_path)
    # The locked versions, so that no new release of a dependency fails this.
    pins = tmp_path / "pins.txt"
    pins.write_text("\n".join(re.findall(r"(?m)^(\w.*) \\$", (ROOT / "requirements.lock").read_text())))
    # Only the modules that are used get compiled, which halves the time.
    lazily = {"PIP_COMPILE": "0", "PYTHONDONTWRITEBYTECODE": ""}

    with Terminal(tmp_path, tmp_path / "venv/bin", PIP_CONSTRAINT=str(pins), **lazily) as terminal:
        terminal.type(f"'{sys.executable}' -m venv venv")
        terminal.type(install, cwd=ROOT)
        terminal.type("command -v ortserve", str(tmp_path / "venv/bin/ortserve"))
        terminal.type(doctor)
        terminal.serve(serve, store="")
        verbs = [command.split()[1] for command, _ in while_serving]
        printed = {
            verb: terminal.type(command, status=int(verb == "compare"))
            for verb, (command, _) in zip(verbs, while_serving, strict=True)
        }
        assert '"version":2,"device":"cpu","outputs":{"y":[[3.0,6.0]]}' in printed["predict"]
        assert "Mul" in printed["compare"]

        http = terminal.server.http
        assert http.get("/models/model:3").json()["batching"]["mergeable"]
        assert terminal.server.outputs("model", [[1, 2]]) == {"y": [[2, 4]]}
        assert (tmp_path / "ortserve-store").is_dir()

        files = [file.name for file in (ROOT / "service/admin/console").iterdir() if file.name != "index.html"]
        for path in ["/", "/docs", *(f"/console/{name}" for name in [*files, "dagre.js"])]:
            assert http.get(path).status_code == 200, path
