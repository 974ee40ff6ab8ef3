"""One rollout over several servers: under load, through kills, and beside a release that knows no rollouts."""

import contextlib
import json
import os
import signal
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import httpx

from service.store import layout
from service.store.ledger import Ledger
from service.workers.incidents import Incidents
from tests.catalog.rollouts.rolling import aliases, ended, post, start, status, with_candidate
from tests.support.models import bare_session, onnx_text
from tests.support.server import refusal, wait_until

ROWS = [[1.0, 3.0], [4.0, 2.0], [5.0, 9.0], [8.0, 6.0]]


def classifier(scores):
    return onnx_text(f"""g (float[N,2] x) => (int64[N] label) {{
        {scores}
        label = ArgMax <axis = 1, keepdims = 0> (scores) }}""")


LIVE = classifier("scores = Identity (x)")
CANDIDATES = {
    "good": classifier("scores = Add (x, x)"),
    "changed": classifier("scores = Neg (x)"),
    # Its table has no entry for a value of 8 or more, which admission's small inputs never are.
    "failing": classifier("""table = Constant <value_floats = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]> ()
        at = Cast <to = 7> (x)  scores = Gather (table, at)"""),
    "slow": classifier("""turns = Constant <value_int = 4000> ()
        scores = Loop (turns, "", x) <body = b (int64 i, bool c, float[N,2] v) => (bool d, float[N,2] w) {
            d = Identity (c)  w = Neg (v) }>"""),
}


def test_under_load_a_good_version_is_promoted_and_bad_ones_reach_no_caller(in_folder):
    survivor, victim = in_folder.start(), in_folder.start()
    for name, candidate in CANDIDATES.items():
        survivor.publish(name, LIVE)
        survivor.publish(name, candidate, activate="false")
        start(victim, name, steps=[0, 0.5, 1], step_requests=20, step_s=0, max_disagreement=0.01)
    labels = bare_session(LIVE).run(None, {"x": ROWS})[0].tolist()
    done, killed, answered_by = threading.Event(), threading.Event(), defaultdict(set)

    def call(server):
        while not done.wait(0.01):
            for name, row, label in ((name, *each) for name in CANDIDATES for each in zip(ROWS, labels, strict=True)):
                try:
                    reply = server.predict(name, {"x": [row]})
                except httpx.TransportError:
                    assert server is victim
                    assert killed.is_set()
                    reply = (server := survivor).predict(name, {"x": [row]})
                assert (reply.status_code, reply.json().get("outputs")) == (200, {"label": [label]}), reply.text
                answered_by[name].add(reply.json()["version"])

    with ThreadPoolExecutor(2) as pool:
        callers = [pool.submit(call, server) for server in (survivor, victim)]
        try:
            wait_until(lambda: status(survivor, "good")["step"] or any(each.done() for each in callers), "the canary")
            killed.set()
            victim.process.send_signal(signal.SIGKILL)
            wait_until(lambda: status(survivor, "good")["state"] != "running" or any(c.done() for c in callers), "it")
            assert not [each.exception() for each in callers if each.done()]
            results = {name: ended(survivor, name) for name in CANDIDATES}
        finally:
            done.set()
    assert [each.result() for each in callers] == [None, None]

    assert results["good"]["state"] == "promoted", results["good"]
    assert (aliases(survivor, "good"), answered_by["good"]) == ({"live": {"version": 2}}, {1, 2})
    for name, limit in {"failing": "max_error_rate", "slow": "max_slowdown", "changed": "max_disagreement"}.items():
        assert (results[name]["state"], results[name]["step"]) == ("rolled_back", 0)
        assert limit in results[name]["reason"]
        assert (aliases(survivor, name), answered_by[name]) == ({"live": {"version": 1}}, {1})
    assert results["changed"]["comparison"]["changed_labels"] == results["changed"]["comparison"]["requests"]
    # Two uploads, three steps and the promotion. The reports made none.
    assert survivor.http.get("/models/good").headers["ETag"] == '"r6"'


def test_the_counts_of_a_killed_or_read_only_server_count_after_a_restart(site):
    writer, reader = site.start(), site.start(read_only=True)
    with_candidate(writer, "m")
    refusal(post(reader, "m"), 403, "read_only")
    start(writer, "m", steps=[1], step_requests=6, step_s=0)
    status(reader, "m")
    # A copy is dropped until both versions are loaded.
    assert [reader.outputs(f"m:{number}", {"x": [0]})["y"] for number in (1, 2)] == [[1], [2]]
    for server, other, total in ((writer, reader, 3), (reader, writer, 5)):
        while status(server, "m")["figures"]["candidate"]["requests"] < total:
            assert server.outputs("m", {"x": [0]}) == {"y": [2]}
        wait_until(lambda: status(other, "m")["comparison"]["requests"] == total, "the report")  # noqa: B023
    for server in (writer, reader):
        server.stop(signal.SIGKILL)

    restarted = site.start()
    assert "5 of 6" in status(restarted, "m")["reason"]
    restarted.outputs("m", {"x": [0]})
    assert ended(restarted, "m")["state"] == "promoted"


def test_a_move_by_a_release_without_rollouts_cancels_it(in_folder):
    server, backend = in_folder.start(), in_folder.open()
    with_candidate(server, "m")
    revision, folder = start(server, "m", steps=[0.5, 1])["id"], layout.model_folder("m")
    record = json.loads(backend.read(layout.record(folder, revision)))
    record |= {"revision": revision + 1, "aliases": record["aliases"] | {"live": {"2": 1}}}
    # It is not announced either, as if that replica had been killed just after its commit.
    assert backend.create(layout.record(folder, revision + 1), json.dumps(record).encode())
    settled = json.loads(wait_until(lambda: backend.read(layout.record(folder, revision + 2)), "the cancel"))
    assert (settled["rollout"]["state"], settled["aliases"]) == ("cancelled", {"live": {"2": 1}})


def test_a_candidate_that_one_server_cannot_load_is_rolled_back_and_then_refused(in_folder):
    first, second = in_folder.start(), in_folder.start()
    with_candidate(first, "m")
    second.outputs("m", {"x": [0]})
    # The first server has it loaded, and has tried it on version 1's inputs.
    record = Ledger(in_folder.open()).read("m")
    (first.store / layout.blob(record.versions[2].content.runnable)).unlink()
    start(first, "m")
    result = ended(first, "m")
    assert result["state"] == "rolled_back"
    assert "m:2 cannot be loaded" in result["reason"]
    refusal(post(second, "m"), 503, "file_damaged")
    assert second.outputs("m", {"x": [0]}) == {"y": [1]}


def test_a_candidate_that_alone_ends_a_worker_during_its_rollout_is_rolled_back(in_folder):
    server = in_folder.start()
    with_candidate(server, "m")
    baseline, candidate = (each.content.runnable for each in Ledger(in_folder.open()).read("m").versions.values())
    with contextlib.closing(Incidents(str(server.store))) as incidents:
        incidents.record("an earlier crash", [candidate])
        (earlier,) = incidents.folder.glob("*.json")
        os.utime(earlier, (earlier.stat().st_mtime - 60,) * 2)
        start(server, "m", steps=[0, 0.5], step_requests=1, step_s=0)
        incidents.record("a crash of either", [baseline, candidate])
        server.outputs("m", {"x": [0]})
        wait_until(lambda: (now := status(server, "m"))["step"] or now["state"] != "running", "a verdict")
        incidents.record("a crash", [candidate])
        result = ended(server, "m")
    assert (result["state"], result["reason"]) == ("rolled_back", "version 2 ended its worker (a crash)")
