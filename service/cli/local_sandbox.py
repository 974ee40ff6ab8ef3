"""The sandbox, for commands that work on files."""

import os
import signal
import sys

from service.core.config import load_config
from service.sandbox.launcher import Sandbox


def local_sandbox() -> Sandbox:
    # A cancelled CI job sends these. Turning them into an exception lets the temporary copies be removed.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    return Sandbox(load_config(None, os.environ, {}))
