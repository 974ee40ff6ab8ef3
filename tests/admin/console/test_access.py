import re

import pytest
from playwright.sync_api import expect

from tests.support.models import adding, onnx_text
from tests.support.server import refusal

MARKUP = "<img src=x onerror=alert(1)>'&amp;"


def test_it_asks_for_a_key_and_then_for_a_stronger_one(start_server, console_of):
    server = start_server(admin_key="the-admin-key", predict_key="the-predict-key", root_path="/ml")
    console = console_of(f"{server.url}/ml").open()
    uploads = []
    console.page.on("request", lambda request: "/models/m?" in request.url and uploads.append(request))
    expect(console.dialog).to_contain_text("This server needs a key")
    console.confirm("Use this key", Key="the-predict-kye")
    expect(console.dialog.get_by_role("alert")).to_contain_text("That key is wrong")
    console.confirm("Use this key", Key=" the-predict-key ")
    expect(console.page.get_by_text("Upload your first model")).to_be_visible()
    expect(console.page.get_by_role("button", name="Upload a model")).to_be_disabled()
    console.drop("m.onnxtxt", adding(1))
    expect(console.dialog).to_contain_text("Changes need the admin key")
    console.confirm("Use this key")
    expect(console.dialog.get_by_role("alert")).to_contain_text("may only predict")
    # Typed, so that it must replace the key that the field holds.
    console.page.keyboard.type("the-admin-key\n")
    console.confirm("Upload")
    console.follow("Try")
    console.press("Predict")
    expect(console.page.get_by_label("Outputs")).to_contain_text('"y": [1.5]')
    expect(console.box("x", "input")).to_be_visible()
    assert "the-admin-key" not in console.page.content()
    assert len(uploads) == 1
    console.expect_refusals(401)


def test_a_read_only_server_takes_no_file_and_says_why(start_server, console_of):
    console = console_of(start_server(read_only=True).url).open()
    upload = console.page.get_by_role("button", name="Upload a model")
    expect(upload).to_be_disabled()
    expect(upload).to_have_accessible_description(re.compile("read-only"))
    console.drop("m.onnxtxt", adding(1))
    expect(console.notices).to_contain_text(re.compile(r"Upload m\.onnxtxt.*read-only"))
    expect(console.dialog).to_have_count(0)


def test_what_a_model_says_stays_text(console, server):
    graph = f'g (float[N] "{MARKUP}") => (float[N] y) {{ ["{MARKUP}"] y = Neg ("{MARKUP}") }}'
    server.publish("markup", onnx_text(graph).replace(">", f', metadata_props: ["note": "{MARKUP}"]>', 1))
    console.open("models/markup")
    expect(console.page.get_by_role("listitem")).to_contain_text(MARKUP)
    console.follow("Graph")
    expect(console.side.get_by_role("definition").last).to_have_text(MARKUP)
    console.find("<img")
    expect(console.side).to_contain_text(f"Neg {MARKUP}")
    assert console.page.locator("main img").count() == 0


def test_the_policy_stops_markup_and_inline_scripts(console, server):
    policy = server.http.get("/").headers["content-security-policy"]
    assert policy.startswith("default-src 'none'")
    assert "unsafe" not in policy
    with console.open().page.expect_console_message(), pytest.raises(Exception, match="TrustedHTML"):
        console.page.evaluate("document.body.innerHTML = '<b>'")
    console.errors.clear()


@pytest.mark.parametrize("name", ["index.html", "nothing.js", "..%2Fapp.py", "worker.js"])
def test_only_its_own_files_are_served(server, name):
    refusal(server.http.get(f"/console/{name}"), 404, "route_not_found")


def test_the_docs_page_needs_no_other_host(console):
    console.page.goto(f"{console.url}/docs")
    expect(console.page.get_by_text("/predict").first).to_be_visible()


def test_it_follows_the_systems_colours(console_of, server):
    def brightness(scheme):
        page = console_of(server.url, color_scheme=scheme).open().page
        return int(page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]"))

    assert brightness("dark") < 50 < 200 < brightness("light")
