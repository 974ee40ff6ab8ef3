"""How much of its rate ortserve keeps with ten times the connections, and with a hundred models."""

from benchmarks import bare
from benchmarks.run import Run
from benchmarks.servers import Example
from benchmarks.workloads import mlp

_MODELS = 100


def measure_connections(run: Run) -> None:
    for model in (model for model in ("mlp", "forest") if model in run.models):
        case = run.case(model)
        with run.ortserve({"model": case.workload.file}) as server:
            server.check(case.examples)
            bodies = [server.body(case.examples[0])]
            server.drained_load(bodies, 64, 1)
            for _ in range(run.rounds):
                usual, scaled = (server.drained_load(bodies, count, run.seconds_for(model)) for count in (64, 640))
                run.record("scale", work=f"{model}, 640 connections against 64", usual=usual.rate, scaled=scaled.rate)


def measure_models(run: Run) -> None:
    # Each has weights of its own, so that nothing can be shared.
    workloads = {f"mlp{seed:02}": mlp(run.folder / f"mlp{seed}.onnx", seed) for seed in range(_MODELS)}
    examples = [Example(each.row, bare.expected_outputs(each), name) for name, each in workloads.items()]
    files, first = {name: workload.file for name, workload in workloads.items()}, examples[0]
    with run.ortserve({first.model: files[first.model]}) as one, run.ortserve(files) as many:
        many.first_answer(many.body(examples[-1]))
        many.check(examples)
        one.check([first])
        # As many bodies for both, so that wrk does the same work.
        same = [one.body(first)] * _MODELS
        loads = [(one, same), (many, same), (many, [many.body(example) for example in examples])]
        for server, bodies in loads:
            server.drained_load(bodies, 64, 1)
        for _ in range(run.rounds):
            usual, *scaled = (server.drained_load(bodies, 64, run.seconds_for("mlp")) for server, bodies in loads)
            for called, load in zip(("one called", "all called in turn"), scaled, strict=True):
                work = f"mlp, {_MODELS} models against 1, {called}"
                run.record("scale", work=work, usual=usual.rate, scaled=load.rate)
