"""ortserve compare."""

import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from service.cli.kept_requests import kept_inputs
from service.cli.options import DEFAULT_URL, AsJson, Kept, Key, Url, check_kept, connect, names_a_file
from service.cli.pull import download
from service.cli.running.options import (
    Atol,
    Device,
    Input,
    Rtol,
    Seed,
    State,
    Symbols,
    Turns,
    input_fields,
    state_field,
)
from service.cli.running.views import show_comparison
from service.cli.terminal import say_json, warn

if TYPE_CHECKING:
    from service.cli.client import Client


def compare(
    a: Annotated[str, typer.Argument(metavar="A", help="A model's file, or a server's version.")],
    b: Annotated[str | None, typer.Argument(metavar="[B]", help="Another; A again if it is left out.")] = None,
    device_a: Device = "cpu",
    device_b: Device = "cpu",
    inputs: Input = None,
    kept: Kept = None,
    symbols: Symbols = None,
    seed: Seed = 0,
    turns: Turns = None,
    state: State = None,
    state_b: Annotated[
        list[str] | None, typer.Option(metavar="INPUT=OUTPUT", help="For B, where its names differ.")
    ] = None,
    rtol: Rtol = None,
    atol: Atol = None,
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    key: Key = None,
) -> None:
    """Run two models, or one on two devices, and name the first node whose results differ."""
    if b is None and device_a == device_b:
        raise typer.BadParameter("give a second model, or another device, as in --device-b reference")
    sides = [
        {"model": model, "device": device, "state": state_field(pairs)}
        for model, device, pairs in ((a, device_a, state), (b or a, device_b, state_b or state))
    ]
    are_files = [names_a_file(model) for model in (a, b or a)]
    check_kept(kept, not all(are_files), bool(inputs or turns))
    request = input_fields(inputs, symbols, seed, turns) | {"a": sides[0], "b": sides[1], "rtol": rtol, "atol": atol}
    if kept:
        request |= kept_inputs(connect(url, key), b if b and are_files[0] else a, kept)
    if any(are_files):
        from service.cli.running.local import run_locally

        with tempfile.TemporaryDirectory(prefix="ortserve-") as folder:
            models = [
                (model, Path(model)) if is_file else _pulled(connect(url, key), side, Path(folder))
                for model, side, is_file in zip((a, b or a), sides, are_files, strict=True)
            ]
            content = run_locally(models, request, {})
        warn(json.loads(content)["warnings"])
    else:
        client = connect(url, key)
        answer = client.call("POST", "compare", content=json.dumps(request))
        client.document(answer, "ok", "outputs", "first_divergence")
        content = answer.content
    reply = json.loads(content)
    if as_json:
        say_json(content)
    else:
        show_comparison(reply)
    raise typer.Exit(0 if reply["ok"] else 1)


def _pulled(client: "Client", side: dict[str, Any], folder: Path) -> tuple[str, Path]:
    """Downloads a version to compare it with a local file. The side gets the version's `state` by default."""
    version = client.document(client.call("GET", "models", side["model"]), "name", "version", "settings")
    ref, target = f"{version['name']}:{version['version']}", folder / "pulled.onnx"
    side["state"] = side["state"] or version["settings"].get("state")
    download(client, ref, str(target), force=False)
    return ref, target
