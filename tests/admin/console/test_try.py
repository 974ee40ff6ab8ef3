import ast
import json
import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.support.models import onnx_text
from tests.support.server import clean_environment

KINDS = onnx_text("""g (string[N] s, bool[N,2] b, int64[N,S] i, float16 h, seq(float[N]) q)
    => (string[N] t, bool[N,2] c, int64[N,S] j, float16 k, int64 n) {
    t = Identity (s) c = Not (b) j = Identity (i) k = Identity (h) n = SequenceLength (q) }""")
WIDE = onnx_text("g (float[N,3000] x) => (float[N,1] y) <int64[1] a = {1}> { y = ReduceSum (x, a) }")


def answers_of_the_snippets(console, folder, **variables):
    def run(*command):
        return subprocess.check_output(command, cwd=folder, env=clean_environment(NO_PROXY="*", **variables), text=True)

    curl, python = (console.page.get_by_label(name, exact=True).text_content() for name in ("curl", "Python"))
    return [
        json.loads(run("sh", "-c", curl))["outputs"],
        ast.literal_eval(run(sys.executable, "-c", python))["outputs"],
    ]


def test_the_prefilled_request_is_answered_and_the_snippets_make_the_same_call(console, server, tmp_path):
    server.publish("kinds", KINDS)
    console.open("models/kinds/1/try").press("Predict")
    outputs = console.page.get_by_label("Outputs", exact=True)
    assert json.loads(outputs.text_content()) == {"t": ["text"], "c": [[False] * 2], "j": [[1] * 8], "k": 0.5, "n": 1}

    text = 'it\'s "true" $HOME / \\ é\n'
    inputs = {"s": [text], "b": [[True, False]], "i": [[2**53 + 1]], "h": float("-inf"), "q": [[None]]}
    expected = {"t": [text], "c": [[False, True]], "j": [[2**53 + 1]], "k": "-Infinity", "n": 1}
    console.page.get_by_label("Inputs").fill(json.dumps(inputs, indent=1).replace("/", "\\/"))
    console.press("Predict")
    assert json.loads(outputs.text_content()) == expected
    assert answers_of_the_snippets(console, tmp_path) == [expected] * 2


def test_a_long_request_goes_by_a_file(console, server, tmp_path):
    server.publish("wide-try", WIDE)
    (tmp_path / "request.json").write_bytes(
        console.open("models/wide-try/1/try").saved_by("Save request.json").read_bytes()
    )
    assert answers_of_the_snippets(console, tmp_path) == [{"y": [[1500]]}] * 2


def test_a_refused_prediction_shows_the_servers_own_message(console, server):
    server.upload("wide-try", WIDE)
    console.open("models/wide-try/1/try").page.get_by_label("Inputs").fill('{"z": [1]}')
    console.press("Predict")
    expect(console.side.get_by_role("alert")).to_have_text(server.predict("wide-try:1", {"z": [1]}).json()["error"])
    console.expect_refusals(422)
    console.page.get_by_label("Inputs").fill('[NaN], "model": "other"')
    console.press("Predict")
    expect(console.side.get_by_role("alert")).to_contain_text(re.compile("not JSON.*position 5"))


def test_a_long_output_hides_no_other_and_a_request_is_kept_for_the_next_version(console, server):
    signature = "g (float[1] x) => (float[2,900] a, float[1] b) <int64[2] s = {2, 900}>"
    for op in ("Abs", "Neg"):
        server.publish("two", onnx_text(f"{signature} {{ a = Expand (x, s) b = {op} (x) }}"))
    console.open("models/two/1/try").page.get_by_label("Inputs").fill("[7.25]")
    console.page.get_by_label("Version", exact=True).select_option("2")
    expect(console.page.get_by_label("curl", exact=True)).to_contain_text("two:2")
    console.press("Predict")
    expect(console.region("Result")).to_contain_text(re.compile(r'"b": \[-7.25\].*a \(2.900\) is cut short', re.DOTALL))


def test_a_trace_follows_a_nan_into_a_body(console, server):
    graph = """g (float[N] x, bool c) => (float[N] y) { y = If (c) <
        then_branch = t () => (float[N] a) { n = Neg (x) [root] a = Sqrt (n) },
        else_branch = e () => (float[N] b) { b = Abs (x) }> }"""
    server.publish("inside", onnx_text(graph))
    console.open("models/inside/1/try").press("Trace")
    expect(console.box("root")).to_have_class(re.compile("culprit"))


def test_a_trace_marks_the_first_nan_though_an_infinity_comes_before_it(console, server):
    nodes = "[log] l = Log (x) [root] r = Sqrt (l) [flip] y = Neg (r)"
    server.publish(
        "nan", onnx_text(f"g (float[N] x) => (float[N] y) {{ [copy] c = Abs (x) {nodes.replace('(x)', '(c)')} }}")
    )
    console.open("models/nan/1/try").page.get_by_label("Inputs").fill("[0, 2]")
    console.press("Trace")
    expect(console.box("root")).to_have_class(re.compile("culprit.*selected"))
    expect(console.region("Result")).to_contain_text("'root' gives NaN")
    for name in ("log", "flip"):
        expect(console.box(name)).to_have_class(re.compile("tainted"))
    expect(console.box("copy")).to_have_class("box node")
    console.page.get_by_label("Inputs").fill("[2]")
    console.press("Trace")
    expect(console.region("Result")).to_contain_text("all finite")
    expect(console.box("root")).not_to_have_class(re.compile("culprit"))


def test_an_infinity_that_reaches_no_output_may_be_meant(console, server):
    server.publish("masked", onnx_text("g (float[N] x) => (float[N] y) { l = Log (x) y = Exp (l) }"))
    console.open("models/masked/1/try").page.get_by_label("Inputs").fill("[0]")
    console.press("Trace")
    expect(console.region("Result")).to_contain_text(re.compile("gives -Infinity.*this may be meant"))


def test_a_profile_colours_each_node_by_its_share_of_the_slowest(console, server):
    graph = "g (float[N,400] x) => (float[400,400] y) { [flip] t = Transpose (x) [product] y = MatMul (t, x) }"
    server.publish("timed", onnx_text(graph))
    console.open("models/timed/1/try")
    with console.page.expect_response("**/run") as ran:
        console.press("Profile")
    times = {each["node"]: each["time_ms"] for each in ran.value.json()["profile"]}
    for name in ("flip", "product"):
        expect(console.box(name)).to_have_class(re.compile("timed"))
        heat = console.box(name).evaluate("(box) => Number(box.style.getPropertyValue('--heat'))")
        assert heat == pytest.approx(times[name] / max(times.values()))
