"""Advice for callers of the API and users of the command line stays off the page."""

import ast
import re

from playwright.sync_api import expect

from tests.support.server import ROOT

# The packages whose messages no call of the console can get.
ELSEWHERE = ("cli", "client", "protocols", "transport", "workers")
FOR_CALLERS = re.compile(
    r"curl|-F |(?<![\w-])--\w|If-Match|ETag|multipart|`data` (part|file)|part `|\?\w+=|=(true|false|inherit)"
    r"|the query|no route|/docs|PATCH|POST|GET |DELETE|`ortserve |Bearer|Idempotency|Content-Type"
)
REWORDED = {
    "there is no route GET '/models/'; /docs lists them all": (
        "The server has nothing at that address; check the name, or reload the page."
    ),
    "it is cut off; copy it again (with curl, use --data-binary, not -d)": "it is cut off; copy it again",
    "it has no tokenizer; upload the model's folder, or say assets=inherit if they fit": (
        "it has no tokenizer; upload the model's folder"
    ),
    "it is split; move it to one first, as with `ortserve alias m live 2`": "it is split; move it to one first",
    "the weights 'w.bin' are missing; send each as a multipart `data` file, or use `ortserve push`": (
        "the weights 'w.bin' are missing; choose them together with the model"
    ),
}
UNCHANGED = [
    "there is no node 'If-Match; GET'; did you mean 'curl (--x), or POST'?",
    "the model's input 'x' has rank 2 (not 3); send [N, 4], or use the edit `set_input_shapes`",
]


def texts_in(node):
    """Each string of the source, with 'x' for what an f-string fills in."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else "'x'" for part in node.values)
    elif isinstance(node, ast.Constant):
        yield str(node.value)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from texts_in(child)


def for_page(console, messages):
    script = "async (messages) => messages.map((await import('/console/advice.js')).forPage)"
    return console.page.evaluate(script, messages)


def test_no_message_in_the_servers_source_brings_advice_for_callers_to_the_page(console):
    service = ROOT / "service"
    files = [file for file in service.rglob("*.py") if file.relative_to(service).parts[0] not in ELSEWHERE]
    texts = {text for file in files for text in texts_in(ast.parse(file.read_text())) if FOR_CALLERS.search(text)}
    # A text without a semicolon may be a remedy for a cause from elsewhere.
    messages = [text if "; " in text else f"it failed; {text}" for text in texts if " " in text]
    assert len(messages) > 50
    assert [text for text in for_page(console.open(), messages) if FOR_CALLERS.search(text)] == []
    assert for_page(console, [*REWORDED, *UNCHANGED]) == [*REWORDED.values(), *UNCHANGED]

    script = "async (text) => (await import('/console/dom.js')).warnings([text])[0].innerHTML"
    assert console.page.evaluate(script, "no '`<b>`'; set `<i>`") == "no '`&lt;b&gt;`'; set <code>&lt;i&gt;</code>"

    expect(console.open("models/a%2Fb%2Fc").page.get_by_role("alert")).to_contain_text("nothing at that address")
    console.expect_refusals(404)
