"""The image's health check: exits with 0 if the server in this container is ready, and else prints why not.

It finds the server as the server finds its own settings, in variables and the config file. It cannot see flags.
"""

import os
import sys
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from service.config import load_config

_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def problem() -> str | None:
    file = os.environ.get("ORTSERVE_CONFIG")
    config = load_config(Path(file) if file else None, os.environ, {})
    host = _LOOPBACK_FOR.get(config.host, config.host)
    connection = HTTPConnection(host, config.port, timeout=8)
    try:
        connection.request("GET", "/readyz")
        reply = connection.getresponse()
        return None if reply.status == 200 else reply.read().decode(errors="replace")
    except (OSError, HTTPException) as error:
        return f"no answer from {host}:{config.port} ({error}); set the port with ORTSERVE_PORT, not --port"


if __name__ == "__main__":
    sys.exit(problem())
