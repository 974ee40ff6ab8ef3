"""Reads the manual's pages, and types their commands into a real shell."""

import re
import subprocess
import sys
from pathlib import Path

from tests.support.server import ROOT, Server, clean_environment

DEFAULT_ADDRESS = "127.0.0.1:8000"
_PATIENCE_SECONDS = 600


def section(page, heading=None):
    """From a heading to the next of any level. Without one, the page's opening."""
    text = (ROOT / page).read_text()
    if heading:
        _, text = re.split(rf"(?m)^##+ {re.escape(heading)}\n", text)
    return re.split(r"(?m)^##+ ", text)[0]


def blocks(text):
    """Each as its language and its content."""
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", text)


def rows(text):
    """The cells of each table's rows, without its head."""
    lines = re.findall(r"(?m)^\|(?!-)(.*)\|$(?!\n\|-)", text)
    return [[cell.strip() for cell in line.split("|")] for line in lines]


def quoted(text):
    return re.findall(r"(?<!`)`([^`]+)`(?!`)", text)


def commands(text):
    """Each with the output that the page shows for it, or None."""
    return [step for language, content in blocks(text) for step in _steps(language, content)]


def _steps(language, content):
    if language == "sh":
        return [(line, None) for line in re.split(r"(?<!\\)\n", content.strip())]
    return re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", content) if language == "console" else []


class Terminal:
    """A reader's shell in `folder`. The one change to what is typed is the server's port, which is a free one."""

    def __init__(self, folder, programs=Path(sys.executable).parent, **variables):
        self.folder = folder
        self.server = None
        path = f"{programs}:{clean_environment()['PATH']}"
        # Those of an enclosing make would reach the one that is typed here.
        self._variables = {"PATH": path, "PYTHONPATH": "", "MAKEFLAGS": "", "ARGS": "", **variables}

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        if self.server:
            self.server.stop()

    def serve(self, command, cwd=".", **settings):
        shell = ["bash", "-c", f'cd "$0" && exec env {command}', cwd]
        self.server = Server(self.folder, command=shell, environment=self._variables, port=0, device="cpu", **settings)

    def type(self, command, shown=None, status=0, cwd=None):
        done = subprocess.run(
            ["bash", "-c", self._readdressed(command)],
            env=clean_environment(**self._variables, ORTSERVE_URL=self._readdressed(DEFAULT_ADDRESS)),
            cwd=cwd or self.folder,
            capture_output=True,
            text=True,
            timeout=_PATIENCE_SECONDS,
        )
        assert done.returncode == status, f"{command}\n{done.stdout}{done.stderr}"
        # curl ends well on a refusal too.
        assert not done.stdout.startswith('{"error"'), done.stdout
        if shown is not None:
            assert done.stdout.strip() == shown.strip(), done.stdout
        return done.stdout

    def follow(self, text):
        """Saves each Python block under the name in its first line, and types each command."""
        for language, content in blocks(text):
            if language == "python":
                (self.folder / content.partition("\n")[0].removeprefix("# ")).write_text(self._readdressed(content))
            for command, shown in _steps(language, content):
                self.type(command, shown)

    def _readdressed(self, text):
        # Nothing can listen on port 0, so no command reaches a server that is not the test's.
        return text.replace(DEFAULT_ADDRESS, f"127.0.0.1:{self.server.port if self.server else 0}")
