"""The child's entry to a run or a comparison."""

from pathlib import Path

from service.lab.launcher import run_out_of_memory
from service.lab.run.comparing import Comparing
from service.lab.run.running import Running
from service.lab.tasks import REPLY_FILE, REQUEST_FILE, Outcome, Task
from service.wire.run_request import parse_compare_request, parse_run_request


def perform(task: Task, scratch: Path) -> Outcome:
    run, body = task.run, (scratch / REQUEST_FILE).read_bytes()
    assert run is not None
    try:
        if len(run.subjects) == 1:
            return Running(run, parse_run_request(body, run.media_type, run.query), task.caps, scratch).perform()
        reply = Comparing(run, parse_compare_request(body), task.caps, scratch).perform()
    except MemoryError:
        raise run_out_of_memory(task.caps) from None
    (scratch / REPLY_FILE).write_text(reply.model_dump_json(), encoding="utf-8")
    return Outcome(device=reply.a.device, failures=int(not reply.ok), warnings=reply.warnings)
