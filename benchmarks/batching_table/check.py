"""Asks a server what it found for a model, and tests that claim against bare onnxruntime."""

import io
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import onnxruntime

from benchmarks import dialects
from benchmarks.batching_table.models import Request, Requests
from benchmarks.servers import start_ortserve

_CALLERS = 4
# A shape that is checked in the background shares a run only in a later round.
_SECONDS_TO_SHARE = 60
_TOLERANCE = 1e-4


def checked_batching(file: Path, make_request: Requests) -> dict[str, Any]:
    """The model's `batching`. Fails unless every answer is right and, as far as it claims, requests share a run."""
    random = np.random.default_rng(0)
    with (
        tempfile.TemporaryDirectory() as store,
        start_ortserve({"model": file}, Path(store), keyed=False) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{server.port}", timeout=300, trust_env=False) as http,
    ):
        server.first_answer(dialects.request_body("ortserve", make_request(random, 0)))
        batching = http.get("/models/model").raise_for_status().json()["batching"]
        http.patch("/models/model", json={"max_wait_ms": 500}).raise_for_status()
        # If all lengths differ, a shared run is a padded one.
        requests = [make_request(random, caller if batching["paddable"] else 0) for caller in range(_CALLERS)]
        bare = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
        names = [output.name for output in bare.get_outputs()]
        alone = [dict(zip(names, bare.run(names, request), strict=True)) for request in requests]
        deadline = time.monotonic() + _SECONDS_TO_SHARE
        while not _shares_a_run(http, requests, alone) and batching["mergeable"]:
            if time.monotonic() > deadline:
                raise SystemExit(f"{file.name} is called mergeable, but no requests shared a run")
        # An audit that fails has each request answered alone, which would hide the fault.
        if _metric(http, r'merge_audits_total{[^}]*"mismatch"'):
            raise SystemExit(f"{file.name} failed an audit")
    return batching


def _shares_a_run(http: httpx.Client, requests: list[Request], alone: list[dict[str, Any]]) -> bool:
    def ask(request: Request) -> bytes:
        headers = {"Content-Type": "application/json", "Accept": "application/x-npz"}
        body = dialects.request_body("ortserve", request)
        return http.post("/predict", content=body, headers=headers).raise_for_status().content

    with ThreadPoolExecutor(len(requests)) as callers:
        for reply, expected in zip(callers.map(ask, requests), alone, strict=True):
            found = np.load(io.BytesIO(reply))
            for name, value in expected.items():
                np.testing.assert_allclose(found[name], value, _TOLERANCE, _TOLERANCE, err_msg=name, strict=True)
    return _metric(http, "batch_rows_sum") > _metric(http, "batch_rows_count")


def _metric(http: httpx.Client, pattern: str) -> float:
    text = http.get("/metrics").raise_for_status().text
    return sum(map(float, re.findall(rf"(?m)^ortserve_{pattern}.* (\S+)$", text)))
