import re

import pytest
from playwright.sync_api import expect

from tests.catalog.rollouts.rolling import aliases, status, with_candidate
from tests.support.models import adding, onnx_text
from tests.support.server import wait_until

CASTING = onnx_text("g (int64[N] x) => (float[N] y) { y = Cast <to = 1> (x) }")
# It agrees with CASTING below 1000, differs from there, and fails from 2000 on.
SCALING = onnx_text("""g (int64[N] x) => (float[N] y) <float[2] factors = {1, 2}, int64 thousand = {1000}> {
    index = Div (x, thousand)  factor = Gather (factors, index)  plain = Cast <to = 1> (x)  y = Mul (plain, factor)
}""")


def hurried(console):
    """Polls come ten times as often."""
    console.page.add_init_script(
        "const later = setTimeout; window.setTimeout = (work, ms) => later(work, ms === 2000 ? 200 : ms)"
    )
    return console


def until_shown(locator, send):
    def is_shown():
        send()
        return locator.is_visible()

    wait_until(is_shown, f"{locator} to show")


def cells(card, table, version):
    return card.get_by_role("table", name=table).get_by_role("row", name=f"Version {version}").get_by_role("cell")


@pytest.mark.parametrize("key", [None, "the-admin-key"])
def test_a_canary_is_watched_and_a_rollout_is_followed_to_each_end(server, start_server, console_of, key):
    if key:
        server = start_server(admin_key=key, predict_key="the-predict-key", root_path="/ml")
        server.http.headers["Authorization"] = f"Bearer {key}"
    server.publish("m", CASTING)
    server.publish("m", SCALING, activate=False)
    console = hurried(console_of(server.url + ("/ml" if key else ""))).open()
    if key:
        console.confirm("Use this key", Key=key)
    console.follow("m")
    card, rollout = console.region("m"), console.region("Rollout of m")

    console.press("Canary: version 2")
    console.confirm("Set the weight", Percent="25")
    expect(console.dialog).to_have_count(0)
    console.follow("Watch the traffic")
    until_shown(card.get_by_text("Version 2 fails every request"), lambda: server.predict("m", [9000]))
    until_shown(cells(card, "Versions", 1).nth(3).get_by_text("0%", exact=True), lambda: server.predict("m", [9000]))
    expect(cells(card, "Versions", 2).first).to_contain_text("live 25%")
    expect(cells(card, "Versions", 2).nth(3)).to_have_text("100%")
    server.http.put("/models/m/aliases/live", json={"version": 1}).raise_for_status()

    console.press("Start a rollout")
    console.confirm("Start", Steps="50, 10")
    expect(console.dialog.locator("input:invalid")).to_be_visible()
    console.confirm("Start", Steps="0, 7, 100")
    expect(rollout.get_by_role("listitem")).to_have_text([re.compile(f"^{s}") for s in ("Shadow", "7%", "100%")])
    started = status(server, "m")
    assert (started["steps"], started["step_requests"], started["max_error_rate"]) == ([0, 0.07, 1], 200, 0.01)
    for value in (0, 1, 2, 1000):
        server.outputs("m", [value])
    expect(rollout).to_contain_text("25% (1 of 4 copied requests")
    expect(rollout.locator("[aria-current]")).to_contain_text("4 of 200 requests")
    console.follow("m")
    console.follow("Follow the rollout")
    console.press("Cancel the rollout")
    console.confirm("End the rollout")
    expect(rollout).to_contain_text("It was cancelled, and version 1 is live")
    assert status(server, "m")["state"] == "cancelled"

    if not key:
        console.press("Start a rollout")
        console.confirm("Start")
        until_shown(rollout.get_by_text("In the shadow, version 2 failed"), lambda: server.predict("m", [9000]))
        expect(rollout).to_contain_text(status(server, "m")["reason"][1:])
        console.press("Start a rollout")
        console.confirm("Start", Steps="100", Requests_in="10", Seconds="0", Most_slowdown="1000000")
        until_shown(rollout.get_by_text("passed every step"), lambda: server.predict("m", [1]))
        assert aliases(server, "m") == {"live": {"version": 2}}
    console.errors[:] = [line for line in console.errors if not (key and "a status of 401" in line)]


def test_each_change_that_lets_keep_versions_delete_a_version_says_so_first(console, server):
    server.publish("short", adding(1), keep_versions=1)
    server.publish("short", adding(2), activate=False)
    server.http.put("/models/short/aliases/next", json={"version": 2}).raise_for_status()
    server.publish("short", adding(3), activate=False)
    console.open("models/short").press("Delete: alias next")
    expect(console.dialog).to_contain_text("This deletes version 2 for good")
    console.confirm("Cancel")
    console.press("Roll out: version 2")
    expect(console.dialog).to_contain_text("Its promotion deletes version 1 for good")
    console.confirm("Start")
    expect(console.region("Rollout of short")).to_be_visible()
    server.http.delete("/models/short/aliases/next").raise_for_status()
    console.press("Cancel the rollout")
    expect(console.dialog).to_contain_text("This deletes version 2 for good")
    console.confirm("End the rollout")
    expect(console.notices).to_contain_text("is cancelled")
    assert server.http.get("/models/short").json()["versions"] == [1, 3]


def test_a_read_only_server_shows_a_rollout_and_says_why_nothing_can_be_changed(server, start_server, console_of):
    with_candidate(server, "shared")
    console = hurried(console_of(start_server(store=server.store, read_only=True).url)).open("live/shared")
    expect(console.page.get_by_role("button", name="Start a rollout")).to_be_disabled()
    server.http.post("/models/shared/rollout", json={"version": 2}).raise_for_status()
    expect(console.page.get_by_role("button", name="Cancel the rollout")).to_be_disabled()
    expect(console.page.get_by_role("note")).to_contain_text("read-only")
    console.follow("shared")
    expect(console.page.get_by_role("button", name="Promote: version 2")).to_be_disabled()
    expect(console.page.locator("main button:enabled")).to_have_count(0)
    expect(console.page.get_by_role("note")).to_contain_text("read-only")


def test_figures_follow_the_traffic_and_go_with_their_version_model_or_server(console, server):
    with_candidate(server, "watched")
    server.outputs("watched", [0] * 50)
    card = hurried(console).open("live").region("watched")
    rate = card.get_by_role("group", name="Requests a second").locator("strong")
    expect(rate).to_have_text("0")
    seven = card.get_by_role("group", name="Rows in a batch").get_by_text("7", exact=True)
    until_shown(seven, lambda: server.outputs("watched:2", [0] * 7))
    expect(card.get_by_role("link", name="Version 1")).to_be_visible()
    card.get_by_role("link", name="Version 1").focus()
    until_shown(card.get_by_role("link", name="Version 2"), lambda: server.outputs("watched:2", [0]))
    server.http.delete("/models/watched:2").raise_for_status()
    expect(card.get_by_role("link", name="Version 2")).to_have_count(0)
    expect(card.get_by_role("link", name="Version 1")).to_be_focused()
    with console.cut_off():
        expect(rate).to_have_text("\N{EN DASH}")
        console.context.set_offline(False)
        expect(rate).to_have_text("0")
    server.http.delete("/models/watched", params={"all": True}).raise_for_status()
    expect(card).to_have_count(0)


def test_rates_and_quantiles_are_those_of_prometheus_and_no_share_is_rounded_away(console):
    def reading(ok, failed, buckets):
        lines = [
            f'ortserve_requests_total{{model="m",status="{status}",version="{version}"}} {count}'
            for status, version, count in ((200, 1, ok), (422, 2, failed))
        ]
        name = "ortserve_request_duration_seconds_bucket"
        lines += [
            f'{name}{{le="{le}",model="m",version="1"}} {n}'
            for le, n in zip(("0.01", "0.03", "+Inf"), buckets, strict=True)
        ]
        return "\n".join([*lines, 'ortserve_queue_rows{model="m",version="1"} 3.0'])

    whole, canary, after_restart, shares = console.open().page.evaluate(
        """async (texts) => {
            const { figures, interval, parseMetrics } = await import("/console/metrics.js");
            const { percent } = await import("/console/format.js");
            const [before, now] = texts.map((text) => parseMetrics(text).get("m"));
            const measured = [interval(now, before, 2)];
            const shares = [0, 1e-7, 0.0001, 0.07, 1 / 3, 0.9949, 0.9999, 0.9999999, 1].map(percent);
            return [figures(measured), figures(measured, 2), interval(before, now, 2), shares.join(" ")];
        }""",
        [reading(100, 0, (100, 100, 100)), reading(190, 10, (125, 175, 200))],
    )
    assert whole.items() >= {"rate": 50, "errors": 0.1, "p50": 20, "p99": 30, "batch": None, "queue": 3}.items()
    assert canary.items() >= {"rate": 5, "errors": 1, "statuses": ["422"], "p50": None}.items()
    assert after_restart is None
    assert shares == "0% 0.00001% 0.01% 7% 33.3% 99.49% 99.99% 99.99999% 100%"


def test_an_old_version_in_use_is_on_show_even_on_a_phone(console_of, server):
    size = server.publish("long-lived", adding(1))["size_bytes"]
    for rows in range(22):
        server.http.patch("/models/long-lived", json={"batching": "auto" if rows % 2 else "off"}).raise_for_status()
    server.http.put("/models/long-lived/aliases/live", json={"weights": {"1": 9999, "23": 1}}).raise_for_status()
    console = console_of(server.url, viewport={"width": 390, "height": 800}).open()
    expect(console.page.get_by_role("row", name="long-lived")).to_contain_text("1 (99.99%), version 23 (0.01%)")
    assert console.page.locator(".card").evaluate("(list) => list.scrollWidth <= list.clientWidth")
    console.follow("long-lived")
    expect(console.page.get_by_role("listitem", name="Version 1", exact=True)).to_contain_text(f"{size} B")
    console.press("Show older (2 versions)")
    expect(console.page.get_by_role("heading", level=3)).to_have_text([f"Version {n}" for n in range(23, 0, -1)])
