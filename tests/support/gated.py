"""`python -m tests.support.gated serve ...` is ortserve, but a stage waits while the file STAGE.shut exists."""

import time
from pathlib import Path

from service.cli.main import main
from service.protocols.native import route
from service.runtime.ort_runtime import OrtRuntime


def gate(owner, name, stage):
    original = getattr(owner, name)

    def gated(*arguments):
        while Path(f"{stage}.shut").exists():
            time.sleep(0.01)
        return original(*arguments)

    setattr(owner, name, gated)


if __name__ == "__main__":
    gate(OrtRuntime, "open_cpu", "load")
    gate(route, "parse_request", "parse")
    gate(route.NativePrediction, "feeds", "convert")
    main()
