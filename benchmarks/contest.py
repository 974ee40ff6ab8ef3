"""ortserve, the tuned peers and bare onnxruntime, in alternating rounds."""

import contextlib
from dataclasses import asdict

from benchmarks import bare, dialects
from benchmarks.run import Run
from benchmarks.servers import Server, start_peer
from benchmarks.tuning import Winners


def measure(run: Run, winners: Winners, connection_counts: list[int]) -> None:
    for model in run.models:
        if counts := [count for count in connection_counts if model != "sentences" or count > 1]:
            with contextlib.ExitStack() as stack:
                _contest(run, winners, model, counts, stack)


def _contest(run: Run, winners: Winners, model: str, counts: list[int], stack: contextlib.ExitStack) -> None:
    case = run.case(model)
    bodies = {name: [dialects.request_body(name, row) for row in case.rows] for name in run.servers}
    entrants = {}
    for name in run.servers:
        if name == "ortserve":
            server = stack.enter_context(run.ortserve({"model": case.workload.file}))
            server.check(case.examples)
            for connections in counts:
                # The warm-up that a peer gets from its trial.
                server.drained_load(bodies[name], connections, 1)
            entrants[name] = dict.fromkeys(counts, server)
        else:
            entrants[name] = _tune(run, winners, name, model, counts, bodies[name], stack)
    has_bare_rate = model != "sentences" and max(counts) > 1
    best_way = bare.best_way(case.workload, run.device) if has_bare_rate else None
    for round_number in range(run.rounds):
        # No server always follows the same one.
        order = run.servers[:: -1 if round_number % 2 else 1]
        for connections in counts:
            for name in order:
                server = entrants[name][connections]
                load = server.drained_load(bodies[name], connections, run.seconds_for(model))
                figures = asdict(load) | {"mib": server.resident_mib()}
                run.record("load", model=model, connections=connections, server=name, **figures)
        if best_way:
            run.record("bare", model=model, rate=bare.rate(case.workload, best_way, run.device), **best_way._asdict())
    for servers in entrants.values():
        for server in set(servers.values()):
            server.check(case.examples)


def _tune(
    run: Run,
    winners: Winners,
    peer: str,
    model: str,
    counts: list[int],
    bodies: list[bytes],
    stack: contextlib.ExitStack,
) -> dict[int, Server]:
    """Leaves running the fastest configuration for each count of connections."""
    case = run.case(model)
    tried = {connections: winners.worth_trying(peer, model, connections) for connections in counts}
    servers = {
        tuning: stack.enter_context(
            start_peer(peer, case.workload.file, case.examples[0], tuning, run.folder, run.device)
        )
        for tuning in set().union(*tried.values())
    }
    for server in servers.values():
        server.check(case.examples)
    best = {}
    for connections, tunings in tried.items():
        # A short load undercounts large batches, since those still running at its end count for nothing.
        is_slow = model not in ("mlp", "forest") and len(tunings) > 1
        seconds, rates = min(2 if is_slow else 1, run.seconds_for(model)), {}
        where = {"model": model, "connections": connections, "server": peer}
        for tuning in tunings:
            rates[tuning] = servers[tuning].drained_load(bodies, connections, seconds).rate
            run.record("trial", **where, **tuning._asdict(), rate=rates[tuning])
        winner = max(tunings, key=rates.__getitem__)
        winners.save(peer, model, connections, winner)
        run.record("winner", **where, **winner._asdict())
        best[connections] = servers[winner]
    for loser in set(servers.values()) - set(best.values()):
        loser.stop()
    return best
