"""The time from starting each server to its first MLP answer, and its memory then."""

import time

from benchmarks import dialects
from benchmarks.run import Run
from benchmarks.servers import Server, Tuning, start_ortserve, start_peer


def measure(run: Run) -> None:
    case, store = run.case("mlp"), run.folder / "filled-store"
    file, example = case.workload.file, case.examples[0]

    def start(name: str, is_first: bool) -> Server:
        if name == "ortserve":
            return start_ortserve({"model": file} if is_first else {}, store, run.device)
        # A peer's smallest configuration.
        return start_peer(name, file, example, Tuning(), run.folder, run.device)

    # This fills the store and the bytecode caches.
    for name in run.servers:
        with start(name, is_first=True) as server:
            server.check([example])
    for _ in range(run.rounds):
        for name in run.servers:
            body = dialects.request_body(name, example.row)
            with start(name, is_first=False) as server:
                server.first_answer(body)
                seconds = time.perf_counter() - server.started
                server.check([example])
                run.record("start", server=name, seconds=seconds, mib=server.resident_mib())
