"""The dashboard, the alerts and the autoscaler's query, in a real Prometheus that scrapes a real server under load."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml

from tests.deploy.programs import DEPLOY, output_of, prometheus_with, require
from tests.support.load import concurrently
from tests.support.models import adding, onnx_text
from tests.support.server import Server, wait_until

DASHBOARD = json.loads((DEPLOY / "grafana/dashboards/ortserve.json").read_text())
QUERIES = [
    pytest.param(panel["title"], target, id=f"{panel['title']} {target['refId']}")
    for panel in DASHBOARD["panels"]
    for target in panel["targets"]
]
(GROUP,) = yaml.safe_load((DEPLOY / "prometheus/alerts.yaml").read_text())["groups"]
ALERTS = {rule["alert"]: rule["expr"] for rule in GROUP["rules"]}
RULE_TESTS = Path(__file__).with_name("alerts.test.yaml")

# Unlike `adding`, it gives NaN for a negative number.
ROOT = onnx_text("g (float[N] x) => (float[N] y) { y = Sqrt (x) }")
# Runs for as many steps as it is told to.
COUNTING = onnx_text("""g (int64 steps, float[N] x) => (float[N] y) <bool go = {1}> {
    y = Loop (steps, go, x) <body = b (int64 i, bool c, float[N] v) => (bool d, float[N] w) {
        d = Identity (c) w = Neg (v) }> }""")


class Prometheus:
    def __init__(self, http, server):
        self.http = http
        self.server = server

    def query(self, expression):
        reply = self.http.post("/api/v1/query", data={"query": expression})
        assert reply.status_code == 200, reply.text
        return [(series["metric"], float(series["value"][1])) for series in reply.json()["data"]["result"]]

    def panel(self, expression, model=".*", version=".*"):
        """With the variables filled in as Grafana does."""
        filled = expression.replace("$model", model).replace("$version", version).replace("$__rate_interval", "10m")
        return self.query(filled)

    def rules(self):
        (group,) = self.http.get("/api/v1/rules").json()["data"]["groups"]
        return group["rules"]

    def unknown_metrics(self, expression):
        """A metric is announced even while it has no series, as a GPU's has none here."""
        announced = set(re.findall(r"^# TYPE (\w+)", self.server.http.get("/metrics").text, re.MULTILINE))
        names = re.findall(r"ortserve_\w+", expression)
        return [name for name in names if re.sub(r"_(bucket|sum|count)$", "", name) not in announced]


def shipped_config_for(server, folder):
    config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "250ms", "evaluation_interval": "250ms"}
    (job,) = config["scrape_configs"]
    job["static_configs"] = [{"targets": [f"127.0.0.1:{server.port}"], "labels": {"namespace": "n", "pod": "p"}}]
    shutil.copytree(DEPLOY / "prometheus", folder)
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    return folder / "prometheus.yml"


def load(server):
    """Good requests to two versions and a shadow, callers' mistakes, NaN, and requests that miss their deadline."""
    requests = [("sound", [1, 2], {}), ("sound:2", [3], {})] * 16 + [("sound:2", ["a"], {}), ("absent", [1], {})]
    requests += [("root", [-1], {})]
    requests += [("slow", {"steps": steps, "x": [1]}, {"timeout_ms": 200}) for steps in [1] + [10**12] * 8]
    concurrently(lambda request: server.predict(*request[:2], **request[2]), requests)


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    require("prometheus")
    folder = tmp_path_factory.mktemp("monitoring")
    # With no card in sight, every load is a fallback.
    server = Server(folder, environment={"CUDA_VISIBLE_DEVICES": ""})
    try:
        server.publish("sound", adding(1))
        server.publish("sound", adding(2), activate=False)
        server.publish("root", ROOT)
        # The first is cancelled, so that one has ended.
        for method in ("POST", "DELETE", "POST"):
            reply = server.http.request(method, "/models/sound/rollout", json={"version": 2, "steps": [0]})
            assert reply.is_success, reply.text
        server.publish("slow", COUNTING, sessions=1, threads=1, batching="off")
        with prometheus_with(shipped_config_for(server, folder / "config")) as http:
            prometheus = Prometheus(http, server)

            def load_shows():
                load(server)
                queued = prometheus.query("max_over_time(ortserve_queue_rows[10m]) > 0")
                shadowed = prometheus.query('rate(ortserve_shadow_requests_total{result="disagreed"}[10m]) > 0')
                return queued and shadowed and len(prometheus.query("rate(ortserve_requests_total[10m]) > 0")) >= 7

            wait_until(lambda: prometheus.query("up == 1"), "the first scrape")
            wait_until(load_shows, "Prometheus to see the load")
            yield prometheus
    finally:
        server.stop()


@pytest.mark.parametrize(("title", "target"), QUERIES)
def test_every_query_draws_a_labelled_line_unless_it_needs_a_gpu(prometheus, title, target):
    assert prometheus.unknown_metrics(target["expr"]) == []
    lines = prometheus.panel(target["expr"])
    if not title.startswith("GPU"):
        legend = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
        # NaN, which Grafana leaves out, is not >= 0.
        assert [labels for labels, value in lines if value >= 0 and legend <= labels.keys()]


def test_every_query_by_model_follows_the_chosen_model_and_version(prometheus):
    targets = (target for panel in DASHBOARD["panels"] for target in panel["targets"])
    by_model = [target["expr"] for target in targets if "{{model}}:{{version}}" in target["legendFormat"]]
    assert by_model
    for expression in by_model:
        lines = prometheus.panel(expression, model="sound", version="2")
        assert {(labels["model"], labels["version"]) for labels, _ in lines} == {("sound", "2")}, expression


def test_the_menus_offer_the_models_and_the_chosen_models_versions(prometheus):
    def offered(name, **chosen):
        (query,) = [variable["query"] for variable in DASHBOARD["templating"]["list"] if variable["name"] == name]
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", query).groups()
        return {labels[label] for labels, _ in prometheus.panel(selector, **chosen)}

    assert offered("model") == {"sound", "slow", "root"}
    assert (offered("version", model="sound"), offered("version", model="slow")) == ({"1", "2"}, {"1"})


@pytest.mark.parametrize("alert", ALERTS)
def test_every_alert_reads_series_that_exist_unless_it_needs_a_gpu(prometheus, alert):
    assert prometheus.unknown_metrics(ALERTS[alert]) == []
    # Without its thresholds and exemptions, an alert is true of any server that has its series.
    lenient = re.sub(r'(>|==) [\d.]+|reason!~"[^"]*"|absent', "", ALERTS[alert])
    assert prometheus.query(lenient) or alert == "OrtserveGpuMemoryFull"


def test_each_faulty_model_raises_its_own_alert_and_no_other(prometheus):
    def raised():
        labels = (alert["labels"] for rule in prometheus.rules() for alert in rule["alerts"])
        # How long requests wait depends on the machine.
        return {(each["alertname"], each.get("model")) for each in labels if each["alertname"] != "OrtserveQueueSlow"}

    expected = {("OrtserveErrors", "slow"), ("OrtserveNanAnswers", "root"), ("OrtserveShadowDisagrees", "sound")}
    wait_until(lambda: raised() == expected, "these alerts alone")
    assert {rule["name"]: rule["health"] for rule in prometheus.rules()} == dict.fromkeys(ALERTS, "ok")


def test_the_adapter_gives_the_autoscaler_one_queue_length_for_each_pod(prometheus):
    (rule,) = yaml.safe_load((DEPLOY / "kubernetes/monitoring/adapter-values.yaml").read_text())["rules"]["custom"]
    (metric,) = yaml.safe_load((DEPLOY / "kubernetes/base/autoscaler.yaml").read_text())["spec"]["metrics"]
    (name,) = {labels["__name__"] for labels, _ in prometheus.query(rule["seriesQuery"])}
    assert name == metric["pods"]["metric"]["name"]
    fields = {"Series": name, "LabelMatchers": 'namespace="n",pod=~"p|q"', "GroupBy": "pod"}
    query = re.sub(r"<<\.(\w+)>>", lambda field: fields[field[1]], rule["metricsQuery"])

    def queue_shows():
        load(prometheus.server)
        return [labels for labels, rows in prometheus.query(query) if rows > 0]

    assert wait_until(queue_shows, "a queue") == [{"pod": "p"}]


def test_promtool_passes_the_tests_of_every_alert():
    require("promtool")
    output_of("promtool", "test", "rules", RULE_TESTS)
    cases = (case for test in yaml.safe_load(RULE_TESTS.read_text())["tests"] for case in test["alert_rule_test"])
    assert {case["alertname"] for case in cases if "exp_alerts" in case} == ALERTS.keys()


def test_promtool_accepts_the_configuration():
    require("promtool")
    output_of("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml")
