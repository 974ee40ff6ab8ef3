"""What a shadow of MiniLM costs live's callers, at half of capacity on a fixed schedule of arrivals.

Loads with and without the shadow take turns on one server, since the machine's speed drifts.
"""

import json
from typing import Any

import numpy as np
import onnx
import uvloop

from benchmarks.callers import Crowd
from benchmarks.run import Run
from benchmarks.servers import Server, start_ortserve

_ROLLOUT = "/models/model/rollout"
_CONNECTIONS, _SECONDS, _WARM_UP_SECONDS = 64, 10, 0.5


def measure(run: Run) -> None:
    case, seconds = run.case("minilm"), run.seconds or _SECONDS
    candidate = onnx.load(case.workload.file)
    candidate.doc_string = "The same weights, as another version."
    with start_ortserve({"model": case.workload.file}, run.folder / "rollout", run.device, keyed=False) as server:
        server.check(case.examples)
        _ask(server, "POST", "/models/model?activate=false", candidate.SerializeToString())
        body = server.body(case.examples[0])

        def crowd() -> Crowd:
            server.wait_until_idle()
            return Crowd(server.port, body, server.process.pid)

        rate = uvloop.run(crowd().closed_loop(_CONNECTIONS, 2, 2)).rate(200) / 2
        # The first copies open the candidate's second session.
        _start_shadow(server)
        uvloop.run(crowd().open_loop(rate, 0, 2))
        _ask(server, "DELETE", _ROLLOUT)
        for round_number in range(run.rounds):
            for has_shadow in (False, True)[:: -1 if round_number % 2 else 1]:
                if has_shadow:
                    _start_shadow(server)
                tally = uvloop.run(crowd().open_loop(rate, _WARM_UP_SECONDS, seconds))
                if failed := tally.latencies.keys() - {200}:
                    raise SystemExit(f"requests failed with {failed}")
                copies = _end_shadow(server) if has_shadow else 0
                p50_ms, p99_ms = np.quantile(tally.latencies[200], [0.5, 0.99]) * 1000
                way, copy_rate = "With a shadow" if has_shadow else "Alone", copies / (_WARM_UP_SECONDS + seconds)
                run.record("rollout", way=way, rate=rate, p50_ms=p50_ms, p99_ms=p99_ms, copies=copy_rate)


def _start_shadow(server: Server) -> None:
    _ask(server, "POST", _ROLLOUT, json.dumps({"version": 2, "steps": [0]}).encode())


def _end_shadow(server: Server) -> int:
    """Returns how many copies it has answered."""
    status = _ask(server, "GET", _ROLLOUT)
    if status["state"] != "running" or status["comparison"]["disagreements"]:
        raise SystemExit(f"an identical version did not pass: {status}")
    _ask(server, "DELETE", _ROLLOUT)
    return int(status["comparison"]["requests"])


def _ask(server: Server, method: str, path: str, body: bytes | None = None) -> Any:
    headers = {} if path == _ROLLOUT else {"Content-Type": "application/octet-stream"}
    status, reply = server.call(path, body, headers, method)
    if status >= 300:
        raise SystemExit(f"{method} {path} answered {status}: {reply[:300]!r}")
    return json.loads(reply or "null")
