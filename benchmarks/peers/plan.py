"""What the benchmark asks of a peer. It travels in the environment, so that the peer's workers see it too."""

import json
import os
from typing import NamedTuple

VARIABLE = "BENCHMARK_PEER_PLAN"


class Plan(NamedTuple):
    file: str
    device: str
    port: int
    # For what a peer cannot be told to leave closed.
    spare_port: int
    folder: str
    # Each tensor's datatype in the Open Inference Protocol, and its rank.
    inputs: dict[str, tuple[str, int]]
    outputs: dict[str, tuple[str, int]]
    batch: int
    workers: int
    threads: int
    # FastAPI's `def` route, in place of `async def`.
    pooled: bool


def given_plan() -> Plan:
    return Plan(**json.loads(os.environ[VARIABLE]))
