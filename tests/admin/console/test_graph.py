import re

import pytest
from playwright.sync_api import expect

from tests.support.models import onnx_text, parse

BRANCHES = onnx_text("""g (float[N] x, bool c) => (float[N] y, int64[1] far) {
    [double] d = Add (x, x)
    [list] many = Constant <value_ints = [LIST]> ()
    [longest] far = Constant <value = int64[1] {9223372036854775807}> ()
    [choice] y = If (c) <
        then_branch = t () => (float[N] a) { [inner] a = Neg (d) },
        else_branch = e () => (float[N] b) { b = Abs (x) }> }""").replace("LIST", ", ".join(map(str, range(500))))


@pytest.fixture(scope="module")
def branches(server):
    server.publish("branches", BRANCHES)
    return "models/branches/1/graph"


def test_a_search_finds_a_node_inside_a_body(console, branches):
    expect(console.open(branches).box("d", "value")).to_have_count(1)
    console.find("INNER")
    expect(console.box("inner")).to_have_class(re.compile("selected"))
    expect(console.box("d", "input")).to_be_visible()
    console.page.get_by_role("button", name="Leave then_branch").click()
    expect(console.box("choice")).to_have_class(re.compile("selected"))


def test_an_int64_is_shown_exactly(console, branches):
    console.open(branches).box("longest").click()
    expect(console.side).to_contain_text("9223372036854775807")


def test_a_long_attribute_is_folded_and_the_background_picks_nothing(console, branches):
    console.open(branches).box("list").click()
    console.side.get_by_text("500 items").click()
    expect(console.side).to_contain_text("0 to 499")
    console.page.get_by_role("application").click(position={"x": 5, "y": 5})
    expect(console.side).to_contain_text("Opsets")


def test_the_keyboard_walks_the_graph_and_queues_an_edit(console, branches):
    keys = console.page.keyboard

    def tab_to(target):
        for _ in range(40):
            keys.press("Tab")
            if target.evaluate("(element) => element === document.activeElement"):
                return
        pytest.fail(f"Tab never reaches {target}")

    expect(console.open(branches).box("double")).to_be_visible()
    tab_to(console.page.get_by_role("link", name="Edit"))
    keys.press("Enter")
    expect(console.side).to_contain_text("Queued edits")
    tab_to(console.page.get_by_role("application"))
    for key, picked in (("ArrowDown", console.box("x", "input")), ("ArrowDown", console.box("double"))):
        keys.press(key)
        expect(picked).to_have_class(re.compile("selected"))
    tab_to(console.page.get_by_role("button", name="Remove"))
    keys.press("Enter")
    keys.press("Enter")
    expect(console.page.get_by_role("button", name="Dry run")).to_be_focused()
    keys.press("Enter")
    expect(console.box("double")).to_have_class(re.compile("removed"))


def test_dragging_pans_and_the_buttons_zoom(console, branches):
    box, mouse = console.open(branches).box("double"), console.page.mouse
    expect(box).to_be_visible()

    def place():
        console.page.evaluate("new Promise(requestAnimationFrame)")
        return box.bounding_box()

    before = place()
    mouse.move(before["x"] + 5, before["y"] + 5)
    mouse.down()
    mouse.move(before["x"] + 65, before["y"] + 35, steps=3)
    mouse.up()
    assert (place()["x"] - before["x"], place()["y"] - before["y"]) == pytest.approx((60, 30), abs=1)
    expect(box).not_to_have_class(re.compile("selected"))
    console.press("Zoom in")
    assert place()["width"] == pytest.approx(1.25 * before["width"], abs=1)


def test_of_ten_thousand_nodes_only_those_in_view_are_drawn(console, server):
    nodes = (f"[n{n}] v{n + 1} = " + (f"Neg (v{n})" if n % 4 < 3 else f"Add (v{n}, v{n - 3})") for n in range(10_000))
    server.publish("long", onnx_text(f"g (float[N] v0) => (float[N] v10000) {{ {' '.join(nodes)} }}"), batching="off")
    expect(console.open("models/long/1/graph").box("n0")).to_be_in_viewport()
    console.find("n9999")
    expect(console.box("n9999")).to_be_in_viewport()
    assert console.page.locator("[data-node]").count() < 50
    console.press("Fit the graph")
    outline, canvas = console.page.locator(".outline"), console.page.get_by_role("application")
    expect(outline).to_be_in_viewport(ratio=1)
    assert canvas.locator("*").count() < 500
    canvas.click(position={"x": 5, "y": 5})
    expect(console.box("v0", "input")).to_be_in_viewport()


def test_a_search_takes_words_in_any_order_and_finds_a_weight_by_its_reader(console, server):
    graph = """g (float[N] x) => (float[N] y) <float w1 = {1}, float w2 = {2}> {
        ["/layer.30/query/Mul"] a = Mul (x, w1)
        ["/layer.3/key/Neg"] b = Neg (a)
        [node_7] y = Mul (b, w2) }"""
    model = parse(graph)
    model.graph.node[2].metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'm.layer.3.query', 'mul_7']")
    server.publish("layers", model)
    expect(console.open("models/layers/1/graph").box("x", "input")).to_be_visible()
    console.page.get_by_role("combobox", name="Find").fill("Query  layer.3")
    found = console.page.get_by_role("listbox").locator("code")
    expect(found).to_have_text(["node_7", "w2", "/layer.30/query/Mul", "w1"])
