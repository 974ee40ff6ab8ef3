"""`python -m tests.support.late serve ...` is ortserve, but FastAPI's import waits while the file fastapi.shut exists.

It first writes the modules imported so far to the file `imported`. It then fails if the file fastapi.broken exists.
"""

import sys
import time
from pathlib import Path


def gate(event, arguments):
    if event != "import" or arguments[0] != "fastapi":
        return
    Path("imported.part").write_text("\n".join(list(sys.modules)))
    Path("imported.part").rename("imported")
    while Path("fastapi.shut").exists():
        time.sleep(0.01)
    if Path("fastapi.broken").exists():
        raise ImportError("FastAPI is broken")


if __name__ == "__main__":
    sys.addaudithook(gate)
    from service.cli.main import main

    main()
