"""Text in and embeddings out with MiniLM, beside the tuned peers and beside ortserve's own rate on token ids."""

import contextlib
import json
from dataclasses import asdict

import numpy as np

from benchmarks import contest, dialects, wrk
from benchmarks.run import TEXT, Run
from benchmarks.servers import Server, require_close
from benchmarks.tuning import Winners

PEERS = ("mosec", "fastapi")
_CONNECTIONS = 64
_EMBEDDINGS = "/v1/embeddings"


def measure(run: Run, winners: Winners) -> None:
    if run.device != "cpu":
        return
    case, tokens, seconds = run.case(TEXT), run.case("sentences"), run.seconds_for(TEXT)
    bodies = {name: [dialects.request_body(name, row) for row in case.rows] for name in ("ortserve", *PEERS)}
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(run.ortserve({"model": case.workload.file.parent}))
        ours.check(case.examples)
        ours.check(tokens.examples)
        servers = {"ortserve": ours} | {
            peer: contest.tune(run, winners, peer, TEXT, [_CONNECTIONS], bodies[peer], stack)[_CONNECTIONS]
            for peer in PEERS
            if peer in run.servers
        }
        ways = [(name, server, server.url, bodies[name]) for name, server in servers.items()]
        ways += [
            ("token arrays", ours, f"http://127.0.0.1:{ours.port}{_EMBEDDINGS}", _token_arrays(run, ours)),
            ("inputs", ours, ours.url, [dialects.request_body("ortserve", row) for row in tokens.rows]),
        ]
        ours.drained_load(bodies["ortserve"], _CONNECTIONS, contest.WARM_UP_SECONDS)
        for round_number in range(run.rounds):
            for name, server, url, sent in ways[:: -1 if round_number % 2 else 1]:
                load = wrk.load(url, sent, server.headers, _CONNECTIONS, seconds)
                server.wait_until_idle()
                run.record("text", way=name, **asdict(load), mib=server.resident_mib())
        for server in servers.values():
            server.check(case.examples)


def _token_arrays(run: Run, server: Server) -> list[bytes]:
    """The same sentences as token ids, for which the reply is also an embedding. Their answers are checked."""
    rows = run.case("sentences").rows
    bodies = [json.dumps({"model": "model", "input": row["input_ids"].tolist()}).encode() for row in rows]
    for body, example in zip(bodies, run.case(TEXT).examples, strict=False):
        (entry,) = json.loads(server.call(_EMBEDDINGS, body)[1])["data"]
        require_close(np.array(entry["embedding"]), example.outputs["embedding"], "a wrong embedding of token ids")
    return bodies
