"""The reference names all that the product has, and nothing else."""

import re
from typing import get_args

from prometheus_client.parser import text_string_to_metric_families

from docs import generate
from docs.generate import find
from tests.support.manual import blocks, quoted, rows, section
from tests.support.models import adding
from tests.support.server import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)


def page(name):
    return (ROOT / "docs" / name).read_text()


def documented_routes():
    for cell, *_ in rows(page("api.md") + page("monitoring.md") + page("protocol.md")):
        if not re.match(r"`[A-Z]+ (/|MODEL)", cell):
            continue
        method = None
        for span in quoted(cell):
            *stated, path = span.partition("?")[0].split()
            method = stated[0] if stated else method
            for model in ("/v2/models/NAME", "/v2/models/NAME/versions/V"):
                yield method, re.sub(r"\{.*?\}(:\{.*?\})?|NAME|\bV\b", "*", path.replace("MODEL", model))


def test_the_routes_are_those_of_the_schema_and_three_pages(server):
    pages = ["/", "/docs", "/openapi.json"]
    assert [server.http.get(path).status_code for path in pages] == [200] * 3
    paths = server.http.get("/openapi.json").json()["paths"]
    served = {(method.upper(), re.sub(r"\{.*?\}", "*", path)) for path, methods in paths.items() for method in methods}
    assert set(documented_routes()) == served | {("GET", path) for path in pages}


def test_a_description_has_the_listed_fields(server):
    listed = {field for cell, _ in rows(section("docs/api.md", "A description")) for field in quoted(cell)}
    server.publish("manual", adding(1))
    assert listed == server.http.get("/models/manual").json().keys()


def test_the_metrics_and_their_types_are_those_of_a_scrape(start_server):
    scrape = start_server(triton_metrics=True).http.get("/metrics").text
    served = {
        family.name + ("_total" if family.type == "counter" else ""): family.type
        for family in text_string_to_metric_families(scrape)
    }
    text = section("docs/monitoring.md", "Metrics") + section("docs/monitoring.md", "Rollouts")
    assert set(re.findall(r"`((?:ortserve|nv)_\w+)`", text)) == served.keys()
    types = {row[0].strip("`"): row[1] for row in rows(text) if len(row) == 4}
    assert types
    assert types.items() <= served.items()


def test_every_edit_is_listed_with_its_fields():
    listed = {}
    for heading in ("Surgery", "Fragments", "Rewrites"):
        for ops, fields, _ in (row for row in rows(section("docs/editing.md", heading)) if len(row) == 3):
            common, _, special = fields.partition("; for ")
            for op in quoted(ops):
                listed[op] = {*quoted(common), *(quoted(special)[1:] if op in quoted(special) else ())}
    fields = [dict(kind.model_fields) for kind in get_args(find("Edit"))]
    assert listed == {get_args(each.pop("op").annotation)[0]: each.keys() for each in fields}


def test_an_edits_options_are_listed(server):
    body = server.http.get("/openapi.json").json()["paths"]["/models/{ref}/edit"]["post"]["requestBody"]
    listed = {row[0].strip("`") for row in rows(section("docs/editing.md", "Request and reply")) if len(row) == 3}
    assert listed == body["content"]["application/json"]["schema"]["properties"].keys()


def test_every_setting_of_a_model_is_listed():
    """tests/core/test_config.py holds config.yaml to all settings and their defaults."""
    assert find("Settings").model_fields.keys() - quoted(section("docs/api.md", "Settings")) == set()


def test_config_yaml_names_every_choice_of_a_setting():
    lines = dict(re.findall(r"(?m)^(\w+): (.*)", (ROOT / "config.yaml").read_text()))
    choices = [
        (name, choice)
        for name, field in find("Config").model_fields.items()
        for choice in get_args(field.annotation)
        if isinstance(choice, str)
    ]
    assert len(choices) > 15
    assert [(name, choice) for name, choice in choices if choice not in re.findall(r"\w+", lines[name])] == []


def test_every_variable_in_the_manual_is_read():
    named = {name.lower() for name in re.findall(r"\bORTSERVE_([A-Z0-9_]+)\b(?!\*)", MANUAL) if name[-1] != "_"}
    assert named - find("Config").model_fields.keys() == {"ca_file", "config", "url"}


def test_the_generated_reference_is_current():
    assert generate.PAGE.read_text() == generate.render(), "run `make reference`"


def test_every_command_is_introduced():
    listed = {span.split()[0] for cell, _ in rows(section("docs/cli.md")) for span in quoted(cell)}
    assert listed == generate.commands().keys()


def test_the_guides_give_each_error_code_its_real_status():
    stated = set(re.findall(r"\b([45]\d\d)\s`([a-z]+_[a-z_]+)`", MANUAL))
    codes = generate.error_codes()
    assert len(stated) > 20
    assert [(status, code) for status, code in stated if code not in codes[int(status)]] == []


def test_the_consoles_policy_is_as_shown(server):
    ((_, policy),) = blocks(section("docs/security.md", "The console"))
    assert policy.split() == server.http.get("/").headers["content-security-policy"].split()


def test_every_make_target_in_the_manual_exists():
    targets = re.search(r"(?m)^\.PHONY: (.*)", (ROOT / "Makefile").read_text())[1].split()
    assert set(re.findall(r"(?m)(?:^|`)make ([a-z-]+)(?:`|$| ARGS)", MANUAL)) - set(targets) == set()


def anchors(file):
    headings = re.findall(r"(?m)^#+ (.*)", file.read_text())
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings():
    links = [
        (page.parent / path if path else page, anchor)
        for page in [*PAGES, ROOT / "CHANGELOG.md"]
        for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text())
    ]
    assert len(links) > 100
    assert [link for link in links if not link[0].exists() or (link[1] and link[1] not in anchors(link[0]))] == []


def test_the_readme_leads_to_every_page():
    table = section("README.md", "Documentation")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in table] == []
