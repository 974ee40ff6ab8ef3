"""The jobs "Compare two versions" and "Read a weight"."""

import io
import re

import numpy as np
import pytest
from onnx import numpy_helper
from playwright.sync_api import expect

from tests.support.models import bare_session, parse

TABLE = np.random.default_rng(0).normal(size=(300, 4)).astype(np.float32)
TABLE[299, 3] = np.inf
SAMPLES = {"ids": np.arange(20)}
KEYS = {"admin_key": "the-admin-key", "predict_key": "the-predict-key"}


def scaling(factor):
    model = parse(f"""g (int64[N] ids) => (float[N, 4] y, int64[N] same) <float k = {{{factor}}}> {{
        [lookup] e = Gather ("a/table #1", ids)
        [scale] s = Mul (e, k)
        [last] y = Neg (s)
        same = Add (ids, far)
        far = Constant <value = int64[1] {{9007199254740993}}> () }}""")
    model.graph.initializer.append(numpy_helper.from_array(TABLE, "a/table #1"))
    return model


def read_a_weight(console):
    console.find("weight lookup")
    weight, finite = console.region("Contents of a/table #1"), TABLE[np.isfinite(TABLE)]
    expect(weight).to_contain_text(f"{finite.min()!s} to {finite.max()!s}")
    bars = weight.get_by_role("img", name="Histogram").locator("title").all_text_contents()
    assert [int(bar.split()[-2]) for bar in bars] == np.histogram(finite, 40)[0].tolist()
    console.press("Next values")
    expect(weight).to_contain_text(f"[4, 1]{TABLE[4, 1]!s}")
    weight.get_by_label("Index").fill("300")
    console.press("Go")
    expect(weight.get_by_role("alert")).to_contain_text("to [299, 3]")
    weight.get_by_label("Index").fill("[299, 3]")
    with console.page.expect_response("**/weight?*") as later:
        console.press("Go")
    assert later.value.json()["statistics"] is None
    expect(weight.locator("[aria-current]")).to_have_text("[299, 3]Infinity")


def compare_two_versions(console, server):
    result = console.region("Result")
    console.follow("Compare")
    expect(console.page.get_by_label("Compare with")).to_have_value("scaled:1")
    console.press("Compare")
    expect(result).to_contain_text("answers differ on the samples of scaled:2")
    before, after = (bare_session(scaling(factor)).run(["y"], SAMPLES)[0] for factor in (2, 3))
    expect(result.get_by_role("row")).to_contain_text(
        ["Output", f"y80 of 80{abs(after - before).max():.4g}", "none of 20"]
    )
    expect(console.box("scale")).to_have_class(re.compile("culprit"))
    expect(console.box("scale")).to_be_in_viewport()

    console.page.get_by_label("Inputs").select_option("recent")
    expect(result).to_be_empty()
    expect(console.box("scale")).not_to_have_class(re.compile("culprit"))
    server.http.delete("/models/scaled/requests")
    server.outputs("scaled", {"ids": [7]})
    console.press("Compare")
    expect(result).to_contain_text("on 1 recent request")
    expect(result).to_contain_text(f"scaled:1{TABLE[7, 0] * 2!s}")


@pytest.mark.parametrize("is_keyed", [False, True])
def test_a_weight_is_read_and_two_versions_are_compared(request, console_of, is_keyed):
    server = request.getfixturevalue("start_server")(**KEYS) if is_keyed else request.getfixturevalue("server")
    if is_keyed:
        server.http.headers["Authorization"] = "Bearer the-admin-key"
    np.savez(samples := io.BytesIO(), **SAMPLES)
    server.publish("scaled", scaling(2))
    files = {"model": scaling(3).SerializeToString(), "samples": samples.getvalue()}
    assert server.http.post("/models/scaled", files=files, params={"activate": False}).status_code == 201
    assert server.http.patch("/models/scaled", json={"keep_requests": 5}).status_code == 200
    console = console_of(server.url).open("models/scaled/2/try")
    if is_keyed:
        console.confirm("Use this key", Key="the-predict-key")
        console.press("Predict")
        expect(console.region("Result")).to_contain_text("9007199254740994")
        console.follow("Compare")
        expect(console.side.get_by_role("note")).to_contain_text("need the admin key")
        console.press("Enter the key")
        console.confirm("Use this key", Key="the-admin-key")
        console.errors[:] = [line for line in console.errors if "a status of 401" not in line]
    console.follow("Graph")
    expect(console.box("lookup")).to_be_visible()
    read_a_weight(console)
    compare_two_versions(console, server)


def test_a_link_compares_with_another_model_on_a_phone(console_of, server):
    for name in ("left", "right"):
        server.publish(name, scaling(2))
    console = console_of(server.url, viewport={"width": 390, "height": 760}).open("models/left/1/compare/right:1")
    expect(console.region("Result")).to_contain_text("same answers on made-up inputs, since neither has samples")
    expect(console.region("Result").locator(".good")).to_have_count(0)
    expect(console.box("ids", "input")).to_be_in_viewport()
    assert console.side.evaluate("(side) => side.scrollWidth") <= 390
