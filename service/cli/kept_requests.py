"""ortserve requests."""

import base64
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from service.cli.inputs import NPZ
from service.cli.options import DEFAULT_URL, Key, Ref, Url, connect
from service.cli.saving import put_in_place, scratch_near, write_chunks
from service.cli.terminal import say, warn
from service.core.names import parse_ref

if TYPE_CHECKING:
    import httpx

    from service.cli.client import Client


def requests(
    ref: Ref,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="F.npz", dir_okay=False, help="Where they go.", show_default="NAME-KIND.npz"
        ),
    ] = None,
    disagreed: Annotated[bool, typer.Option("--disagreed", help="Those on which a shadow disagreed.")] = False,
    turns: Annotated[bool, typer.Option("--turns", help="Each request unchanged, for run and compare.")] = False,
    clear: Annotated[bool, typer.Option("--clear", help="Drop them on the server, and download nothing.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace a file that has other content.")] = False,
    url: Url = DEFAULT_URL,
    key: Key = None,
) -> None:
    """Download the real requests that a model has kept, as samples."""
    client, name = connect(url, key), parse_ref(ref).name
    if clear:
        if output or disagreed or turns:
            raise typer.BadParameter("it drops both kinds and saves nothing; download first", param_hint="--clear")
        if (reply := client.call("DELETE", "models", name, "requests")).status_code != 204:
            raise client.stranger(reply)
        say(f"the kept requests of {name} are cleared")
        return
    kind = "disagreed" if disagreed else "recent"
    reply = _download(client, ref, kind, "turns" if turns else "rows")
    target = output or Path(f"{name}-{kind}.npz")
    with scratch_near(target) as scratch:
        file = write_chunks(scratch / "requests", [reply.content])
        # They are other people's data.
        file.chmod(0o600)
        put_in_place({target: file}, overwrite=force)
    say(f"{target}: {reply.headers['x-requests']} requests")


def kept_inputs(client: "Client", ref: str, kind: str) -> dict[str, str]:
    """Returns the field that gives a run or a comparison the kept requests, each as a turn."""
    return {"inputs_file": base64.b64encode(_download(client, ref, kind, "turns").content).decode()}


def _download(client: "Client", ref: str, kind: str, form: str) -> "httpx.Response":
    """Returns the reply that holds the npz, and prints its warnings."""
    reply = client.call("GET", "models", ref, "requests", params={"kind": kind, "form": form})
    if reply.headers.get("content-type") != NPZ or "x-requests" not in reply.headers:
        raise client.stranger(reply)
    warn(json.loads(reply.headers["x-warnings"]))
    return reply
