"""Starts each contender on loopback, and loads it with wrk."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

CONTENDERS = ("ortserve", "fastapi def", "fastapi async")

_START_SECONDS = 180
_WRK_SCRIPT = """
wrk.method = "POST"
wrk.headers["Content-Type"] = "application/json"
wrk.body = [==[%s]==]
function done(summary, latency)
  local e = summary.errors
  print(string.format("[%%d, %%d, %%d, %%d, %%d]", summary.requests, summary.duration,
    latency:percentile(50), latency:percentile(99), e.connect + e.read + e.write + e.status + e.timeout))
end
"""


@dataclass(frozen=True)
class Load:
    rate: float
    p50_ms: float
    p99_ms: float


@dataclass(frozen=True)
class Running:
    process: subprocess.Popen[bytes]
    url: str
    body: str
    script: Path

    def predict(self) -> dict[str, Any]:
        """Waits for the server to start, if it must."""
        deadline = time.monotonic() + _START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.ConnectError):
                headers = {"Content-Type": "application/json"}
                reply = httpx.post(
                    self.url, content=self.body, headers=headers, timeout=_START_SECONDS, trust_env=False
                )
                return dict(reply.raise_for_status().json()["outputs"])
            time.sleep(0.05)
        raise SystemExit(f"{self.process.args!r} did not start")

    def resident_mib(self) -> float:
        return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(self.process.pid)])) / 1024

    def load(self, connections: int, seconds: int) -> Load:
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "30s", "-s", str(self.script)]
        last_line = subprocess.check_output([*command, self.url], text=True).splitlines()[-1]
        requests, microseconds, p50, p99, failures = json.loads(last_line)
        if failures:
            raise SystemExit(f"{failures} requests to {self.process.args!r} failed")
        return Load(requests / microseconds * 1e6, p50 / 1000, p99 / 1000)


@contextlib.contextmanager
def running(contender: str, model: Path, body: str, folder: Path) -> Iterator[Running]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    if contender == "ortserve":
        arguments = ["service", "serve", f"model={model}", "--port", port, "--store", str(folder / "store")]
    else:
        arguments = ["benchmarks.baseline", str(model), port, contender.split()[1]]
    script = folder / "request.lua"
    script.write_text(_WRK_SCRIPT % body)
    # Default settings, whatever the caller's shell has.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("ORTSERVE_")}
    with (folder / "server.log").open("ab") as log:
        process = subprocess.Popen([sys.executable, "-m", *arguments], stderr=log, env=environment)
    try:
        yield Running(process, f"http://127.0.0.1:{port}/predict", body, script)
    finally:
        process.kill()
        process.wait()
