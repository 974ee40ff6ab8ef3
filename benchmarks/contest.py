"""ortserve, the tuned peers and bare onnxruntime, in alternating rounds."""

import contextlib
from collections.abc import Callable
from dataclasses import asdict
from functools import partial

from benchmarks import bare, dialects, quantizing
from benchmarks.run import SENTENCES, TEXT, Run
from benchmarks.servers import Example, Server, start_peer
from benchmarks.tuning import Winners
from benchmarks.workloads import Workload

_HEAVY = ("dense", "minilm")
# With 64, there are too few callers for the batches at which bare onnxruntime is fastest.
_BINARY_CONNECTIONS = (64, 256)
# As long as a peer's trial.
WARM_UP_SECONDS = 2


def measure(run: Run, winners: Winners, connection_counts: list[int]) -> None:
    for model in run.models:
        if counts := [count for count in connection_counts if model not in SENTENCES or count > 1]:
            with contextlib.ExitStack() as stack:
                _contest(run, winners, model, counts, stack)


def _contest(run: Run, winners: Winners, model: str, counts: list[int], stack: contextlib.ExitStack) -> None:
    case, seconds = run.case(model), run.seconds_for(model)
    bodies = {name: [dialects.request_body(name, row) for row in case.rows] for name in run.servers}
    entrants, extras = {}, list[Callable[[], None]]()
    for name in run.servers:
        if name == "ortserve":
            # One for each load, as a peer has, so that each shows the memory that its own load takes.
            entrants[name] = {
                count: _warm(run, case.workload, case.examples, bodies[name], count, stack) for count in counts
            }
        else:
            entrants[name] = tune(run, winners, name, model, counts, bodies[name], stack)
    if (ours := entrants.get("ortserve", {}).get(64)) and model in _HEAVY:
        ours.check_binary(case.examples)
        extras += [partial(_binary, run, ours, model, connections) for connections in _BINARY_CONNECTIONS]
    if ours and model in SENTENCES and run.device == "cpu":
        extras.append(_per_token(run, model, bodies["ortserve"], stack))
    if model not in SENTENCES and max(counts) > 1:
        extras.append(partial(_bare, run, model, bare.best_way(case.workload, run.device)))
    for round_number in range(run.rounds):
        # No server always follows the same one.
        order = run.servers[:: -1 if round_number % 2 else 1]
        for connections in counts:
            for name in order:
                server = entrants[name][connections]
                figures = asdict(server.drained_load(bodies[name], connections, seconds))
                run.record(
                    "load", model=model, connections=connections, server=name, **figures, mib=server.resident_mib()
                )
        for extra in extras:
            extra()
    for servers in entrants.values():
        for server in set(servers.values()):
            server.check(case.examples)


def _warm(
    run: Run,
    workload: Workload,
    examples: list[Example],
    bodies: list[bytes],
    connections: int,
    stack: contextlib.ExitStack,
) -> Server:
    server = stack.enter_context(run.ortserve({"model": workload.file}))
    # Checking them all at once is a load of its own.
    server.check(examples if connections > 1 else examples[:1])
    server.drained_load(bodies, connections, WARM_UP_SECONDS)
    return server


def _bare(run: Run, model: str, way: bare.Way) -> None:
    run.record("bare", model=model, rate=bare.rate(run.case(model).workload, way, run.device), **way._asdict())


def _binary(run: Run, server: Server, model: str, connections: int) -> None:
    load = server.binary_load(run.case(model).workload.row, connections, run.seconds_for(model))
    run.record("binary", model=model, connections=connections, rate=load.rate)


def _per_token(run: Run, model: str, bodies: list[bytes], stack: contextlib.ExitStack) -> Callable[[], None]:
    """Starts ortserve with the model's quantized version, and returns what measures one round."""
    case = run.case(model)
    file = quantizing.quantized(case.workload.file, "per_token", None, run.folder / f"{model}-per-token.onnx")
    workload, rows = Workload(file, case.workload.row), [example.row for example in case.examples]
    examples = list(map(Example, rows, bare.answers(workload, rows)))
    server = _warm(run, workload, examples, bodies, 64, stack)

    def measure_round() -> None:
        run.record("per_token", model=model, rate=server.drained_load(bodies, 64, run.seconds_for(model)).rate)
        server.check(examples)

    return measure_round


def tune(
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
        longest = 4 if model == TEXT else 2
        seconds, rates = min(longest if is_slow else 1, run.seconds_for(model)), {}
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
