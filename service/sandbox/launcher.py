"""Runs a job in a fresh, capped process, since an untrusted model may crash, loop or exhaust memory."""

import asyncio
import errno
import os
import pickle
import signal
from collections import Counter
from pathlib import Path
from typing import cast

from service.core import errors, logs
from service.core.config import Config, mebibytes
from service.core.errors import Unavailable
from service.sandbox.environment import child_environment, secret_files
from service.sandbox.fork_server import Launch
from service.sandbox.processes import Processes
from service.schemas.jobs.job import JOB_FILE, REPORT_FILE, Caps, Crash, Job, Result

_BASE_MEMORY = mebibytes(4096)
_MEMORY_PER_MODEL_BYTE = 4
_CHILDREN_AT_ONCE = 2
_MOST_RUNS_WAITING = 64
# The child ends itself at its caps; this covers only its start.
_START_SECONDS = 60
# A low probe_timeout_s asks for less probing, and must not make a sound model fail on its samples.
_LEAST_SAMPLES_SECONDS = 10
_QUEUES = {"models": _CHILDREN_AT_ONCE, "runs": _CHILDREN_AT_ONCE, "gpu_copies": _CHILDREN_AT_ONCE, "shape_proofs": 1}


class Sandbox:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._processes = Processes(child_environment(config, os.environ))
        self._permits = {queue: asyncio.Semaphore(children) for queue, children in _QUEUES.items()}
        # The jobs of each queue that are running or waiting.
        self._pending = Counter[str]()

    async def run(self, scratch: Path, job: Job[Result]) -> Result:
        """Performs the job in a child, which writes its files in `scratch`.

        Raises the job's own ServiceError, the job's error for a crash, or OSError if the disk is full.
        """
        if job.queue == "runs" and self._pending[job.queue] >= _CHILDREN_AT_ONCE + _MOST_RUNS_WAITING:
            raise Unavailable("queue_full", f"{_MOST_RUNS_WAITING} runs are waiting already; try again later")
        caps, report_file = self._caps(job), scratch / REPORT_FILE
        report_file.unlink(missing_ok=True)
        self._pending[job.queue] += 1
        try:
            await asyncio.to_thread(lambda: (scratch / JOB_FILE).write_bytes(pickle.dumps((job, caps))))
            async with self._permits[job.queue]:
                status = await self._run_child(job, scratch, caps)
        finally:
            self._pending[job.queue] -= 1
        if status == errno.ENOSPC:
            raise OSError(errno.ENOSPC, "no room for the job's files")
        report = job.report_type().model_validate_json(report_file.read_bytes() if report_file.exists() else "{}")
        if report.refusal is not None:
            kind, code, message = report.refusal
            raise getattr(errors, kind)(code, message)
        if report.finished:
            return cast(Result, report.result)
        crash = Crash(status, report.stage, caps)
        if report.result is None:
            raise job.failure(crash)
        salvaged = job.salvage(report.result, crash)
        return await self.run(scratch, salvaged) if isinstance(salvaged, Job) else salvaged

    async def _run_child(self, job: Job[Result], scratch: Path, caps: Caps) -> int:
        # A child may run a model's own samples and another version's.
        seconds = _START_SECONDS + caps.load_seconds + caps.probe_seconds + 2 * caps.samples_seconds
        # No other job's module, since an upload has no use for onnx-ir, which is slow to import.
        preloaded = [job.function.partition(":")[0], "service.graph.preload"]
        launch = Launch(
            "service.sandbox.child", preloaded, str(scratch.absolute()), secret_files(self._config, os.environ)
        )
        with (scratch / "stderr").open("w+b") as log:
            status = await self._processes.run(launch, log, seconds)
            log.seek(max(0, log.seek(0, 2) - 4000))
            stderr = log.read().decode(errors="replace")
        if status not in (0, -signal.SIGALRM):
            logs.warning("a child process ended early", status=status, stderr=stderr)
        elif '.py", line ' in stderr:
            logs.warning("an edit failed unexpectedly", stderr=stderr)
        return status

    def _caps(self, job: Job[Result]) -> Caps:
        memory = self._config.admission_memory_mb
        automatic = _BASE_MEMORY + _MEMORY_PER_MODEL_BYTE * job.copies * job.model_bytes
        return Caps(
            load_seconds=getattr(self._config, job.timeout),
            probe_seconds=self._config.probe_timeout_s,
            samples_seconds=max(self._config.probe_timeout_s, _LEAST_SAMPLES_SECONDS),
            memory_bytes=automatic if memory == "auto" else mebibytes(memory),
            samples_bytes=mebibytes(self._config.max_body_mb),
            trace_bytes=mebibytes(self._config.max_trace_mb),
        )
