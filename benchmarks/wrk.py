"""Loads a server on loopback with wrk."""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

_SCRIPT = """
local requests, sent = {}, 0
function init(arguments)
  for _, path in ipairs(arguments) do
    local file = io.open(path, "rb")
    table.insert(requests, wrk.format("POST", nil, nil, file:read("*a")))
    file:close()
  end
  wrk.method, wrk.body = "POST", io.open(arguments[1], "rb"):read("*a")
end
function done(summary, latency)
  local e = summary.errors
  print(string.format("[%d, %d, %d, %d, %d]", summary.requests, summary.duration,
    latency:percentile(50), latency:percentile(99), e.connect + e.read + e.write + e.status + e.timeout))
end
"""
# Without this function, wrk sends one prepared request and never enters Lua.
_IN_TURN = """
function request()
  sent = sent + 1
  return requests[sent % #requests + 1]
end
"""


@dataclass(frozen=True)
class Load:
    rate: float
    p50_ms: float
    p99_ms: float


def load(url: str, bodies: Sequence[bytes], headers: Mapping[str, str], connections: int, seconds: int) -> Load:
    """Sends the bodies in turn, and ends the benchmark if any request fails."""
    if shutil.which("wrk") is None:
        raise SystemExit("the benchmark needs wrk; install it (apt-get install wrk)")
    with tempfile.TemporaryDirectory() as folder:
        script, files = Path(folder, "load.lua"), [Path(folder, str(index)) for index in range(len(bodies))]
        script.write_text(_SCRIPT + (_IN_TURN if len(bodies) > 1 else ""))
        for file, body in zip(files, bodies, strict=True):
            file.write_bytes(body)
        options = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "30s", "-s", script]
        fields = [f"-H{name}: {value}" for name, value in headers.items()]
        report = subprocess.check_output(["wrk", *options, *fields, url, "--", *files], text=True)
    requests, microseconds, p50, p99, failures = json.loads(report.splitlines()[-1])
    if failures:
        raise SystemExit(f"{failures} requests to {url} failed")
    return Load(requests / microseconds * 1e6, p50 / 1000, p99 / 1000)
