"""The manual against the product."""

import ast
import json
import re
import shlex

from service import errors
from tests.support.server import ROOT


def test_the_readmes_request_gets_the_readmes_answer_from_what_make_run_serves(start_server):
    (arguments,) = re.findall(r"ortserve serve (.*) \$\(ARGS\)", (ROOT / "Makefile").read_text())
    server = start_server(*(word if word.startswith("-") else ROOT / word for word in arguments.split()), device="cpu")
    ((command, answer),) = re.findall(r"^\$ (curl .*)\n(.*)", (ROOT / "README.md").read_text(), re.MULTILINE)
    _, url, _, body = shlex.split(command)
    assert server.http.post(url.removeprefix("http://127.0.0.1:8000"), content=body).json() == json.loads(answer)


def test_every_error_code_is_listed():
    kinds = {kind.__name__ for kind in errors.ServiceError.__subclasses__()} | {"error_body"}
    nodes = (node for file in (ROOT / "service").rglob("*.py") for node in ast.walk(ast.parse(file.read_bytes())))
    calls = (node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] in kinds)
    codes = {call.args[0].value for call in calls if isinstance(call.args[0], ast.Constant)}
    table = (ROOT / "docs/api.md").read_text().partition("## Errors")[2]
    assert len(codes) > 40
    assert {code for code in codes if f"`{code}`" not in table} == set()


def test_links_lead_to_files():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [page.parent / link for page in pages for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())]
    assert links
    assert [link for link in links if not link.exists()] == []
