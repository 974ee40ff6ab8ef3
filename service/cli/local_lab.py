"""The capped child process, for commands that work on files."""

import os

from service.cli.terminal import Refusal
from service.config import load_config
from service.errors import StartupError
from service.lab.launcher import Lab


def local_lab() -> Lab:
    try:
        return Lab(load_config(None, os.environ, {}))
    except StartupError as error:
        raise Refusal(str(error)) from None
