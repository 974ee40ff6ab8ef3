"""ortserve rollout: starts, follows or cancels a rollout."""

import json
import threading
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from service.cli.options import DEFAULT_URL, AsJson, Key, Name, Url, connect
from service.cli.terminal import CliError, printable, say, say_json
from service.cli.views import rollout_progress
from service.core.errors import quote

if TYPE_CHECKING:
    from service.cli.client import Client

_POLL_SECONDS = 0.5
# Within a step, a line is printed at most this often, so that a pipeline's log stays short.
_PROGRESS_SECONDS = 5
_FIELDS = ("id", "state", "step", "reason")


def _option(metavar: str, text: str, default: str) -> Any:
    """The default is the server's. It is repeated here, since importing its schema would slow every command's start."""
    return typer.Option(metavar=metavar, help=text, show_default=default)


def rollout(
    name: Name,
    version: Annotated[
        int | None, typer.Argument(metavar="VERSION", help="The candidate. Without it, follow the latest rollout.")
    ] = None,
    steps: Annotated[
        str | None, _option("SHARES", "The candidate's shares of live; 0 is a shadow.", "0,0.1,0.5,1")
    ] = None,
    step_requests: Annotated[int | None, _option("N", "The least requests of a step.", "200")] = None,
    step_s: Annotated[float | None, _option("SECONDS", "The least time of a step.", "60")] = None,
    max_error_rate: Annotated[float | None, _option("SHARE", "Of errors beyond live's.", "0.01")] = None,
    max_slowdown: Annotated[float | None, _option("FACTOR", "Of live's latency.", "2")] = None,
    max_disagreement: Annotated[float | None, _option("SHARE", "Of answers that differ.", "no limit")] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Print the status, and do not wait for the end.")] = False,
    cancel: Annotated[bool, typer.Option("--cancel", help="Cancel the running rollout.")] = False,
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    key: Key = None,
) -> None:
    """Take a version through shadow and canary to live. Exits with 1 if it is rolled back or cancelled."""
    given = {
        "version": version,
        "steps": None if steps is None else _shares(steps),
        "step_requests": step_requests,
        "step_s": step_s,
        "max_error_rate": max_error_rate,
        "max_slowdown": max_slowdown,
        "max_disagreement": max_disagreement,
    }
    plan = {field: value for field, value in given.items() if value is not None}
    if plan and (cancel or version is None):
        raise typer.BadParameter("give a version to start a rollout, or else no limits or steps", param_hint="VERSION")
    client, path = connect(url, key), ("models", name, "rollout")
    if plan:
        # Not `json=`, which raises on NaN where the server would explain.
        reply = client.change("POST", *path, content=json.dumps(plan))
    else:
        reply = client.change("DELETE", *path) if cancel else client.call("GET", *path)
    status = client.document(reply, *_FIELDS)
    if not (detach or cancel):
        status = _follow(client, name, status)
    if as_json:
        say_json(json.dumps(status).encode())
    outcome = f"{name}:{status['version']} {status['state'].replace('_', ' ')}: {status['reason']}"
    if status["state"] in ("rolled_back", "cancelled") and not cancel:
        raise CliError(outcome)
    if not as_json:
        say(outcome)


def _follow(client: "Client", name: str, status: dict[str, Any]) -> dict[str, Any]:
    """Prints progress, and returns the status once nothing more will happen by itself."""
    started, step, line, printed = status["id"], None, None, 0.0
    with client.keeping_connections():
        while status["state"] == "running" and not status["holding"]:
            is_due = status["step"] != step or time.monotonic() - printed > _PROGRESS_SECONDS
            if is_due and line != (line := rollout_progress(status)):
                typer.echo(printable(line), err=True)
                step, printed = status["step"], time.monotonic()
            time.sleep(_POLL_SECONDS)
            try:
                status = client.patient_call("GET", "models", name, "rollout", unwanted=threading.Event()).json()
            except CliError as error:
                raise CliError(f"{error}; if the rollout goes on, `ortserve rollout {name}` follows it again") from None
            if status["id"] != started:
                raise CliError(f"the rollout ended, and another has begun; see `ortserve show {name}` for what is live")
    return status


def _shares(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise typer.BadParameter(f"{quote(text)} is not valid; write 0,0.1,0.5,1", param_hint="--steps") from None
