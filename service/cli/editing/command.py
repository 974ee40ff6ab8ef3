"""ortserve edit."""

import base64
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from service.cli.editing.edit_file import read_edit_file
from service.cli.model_files.upload import find_weights
from service.cli.options import (
    DEFAULT_URL,
    MODEL_SUFFIXES,
    AsJson,
    FileOrRef,
    Kept,
    Key,
    Url,
    check_kept,
    connect,
    names_a_file,
)
from service.cli.pull import download
from service.cli.terminal import CliError, say, say_columns, say_json, warn
from service.cli.views import alias_target, edit_rows
from service.core.names import LIVE

if TYPE_CHECKING:
    from service.cli.client import Client
    from service.codecs.edit_request import EditRequest


def edit(
    source: FileOrRef,
    edits: Annotated[
        Path, typer.Argument(metavar="EDITS", exists=True, dir_okay=False, help="A list of edits, in YAML or JSON.")
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="OUT.onnx",
            dir_okay=False,
            help="Where the result goes.",
            show_default="for a file, FILE-edited.onnx",
        ),
    ] = None,
    samples: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="An npz of real inputs, to calibrate and compare on."),
    ] = None,
    kept: Kept = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check and compare, but keep nothing.")] = False,
    activate: Annotated[bool, typer.Option("--activate", help="For a ref: make the result live.")] = False,
    save_as: Annotated[str | None, typer.Option(metavar="NAME", help="For a ref: keep it under this name.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the original, or other files that differ.")] = False,
    idempotency_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="For a ref: a second run with this key makes no second version.")
    ] = None,
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    key: Key = None,
) -> None:
    """Change a model's graph, and compare the result with the original."""
    is_file = names_a_file(source)
    if is_file and (activate or save_as):
        raise typer.BadParameter(f"--activate and --save-as are for a server's version, and {source} is a file")
    if idempotency_key is not None and (is_file or not re.fullmatch(r"[!-~]{1,255}", idempotency_key)):
        raise typer.BadParameter(
            "it is for a server's version, and takes 1 to 255 visible ASCII characters", param_hint="--idempotency-key"
        )
    if output and output.suffix.lower() in MODEL_SUFFIXES[1:]:
        raise typer.BadParameter("the result is binary ONNX; end its name with .onnx", param_hint="-o")
    request, fragment_files = _read_request(edits, is_file)
    dry_run, kept = dry_run or request.dry_run, kept or request.kept
    check_kept(kept, not is_file, samples is not None)
    if not is_file:
        options = {"dry_run": dry_run, "activate": activate or request.activate, "save_as": save_as or request.save_as}
        options |= {"kept": kept} if kept else {}
        client = connect(url, key)
        ref = _edit_version(client, source, replace(request, samples=samples), options, as_json, idempotency_key)
        if output and not dry_run:
            download(client, ref, str(output), force)
        return

    from service.cli.editing.local import Destination, edit_locally

    if request.activate or request.save_as:
        warn(["`activate` and `save_as` are for a server's version, and mean nothing for a file"])
    model = Path(source)
    target = output or model.with_name(f"{model.stem}-edited.onnx")
    destination = None if dry_run else Destination(target, force, is_chosen=output is not None)
    result = edit_locally(model, request.edits, fragment_files, samples, destination)
    warn(result["warnings"])
    if as_json:
        say_json(json.dumps(result).encode())
        return
    say("a dry run: nothing was written" if dry_run else f"{target} written")
    say_columns(edit_rows(result))


def _read_request(file: Path, is_local: bool) -> tuple["EditRequest", dict[str, Path]]:
    """Returns the request, and the fragments that stay files because of their external weights, by ref."""
    from service.codecs.edit_request import parse_edit_request

    document, kept = read_edit_file(file), {}
    listed = document.get("edits") if isinstance(document, dict) else None
    for index, each in enumerate(listed if isinstance(listed, list) else []):
        fragment = each.get("fragment") if isinstance(each, dict) else None
        if not isinstance(fragment, dict):
            continue
        if "ref" in fragment and is_local:
            raise CliError(f"edit {index}: a `ref` needs a server; pull that version, and write `file: PATH`")
        if fragment.keys() == {"file"}:
            path = file.parent / str(fragment["file"])
            if not path.is_file():
                raise CliError(f"edit {index}: there is no file {path}; a fragment's path starts from {file}'s folder")
            if is_local and find_weights(path):
                kept[str(path)], each["fragment"] = path, {"ref": str(path)}
            else:
                each["fragment"] = {"base64": base64.b64encode(path.read_bytes()).decode()}
    return parse_edit_request(document), kept


def _edit_version(
    client: "Client", ref: str, request: "EditRequest", options: dict[str, Any], as_json: bool, key: str | None
) -> str:
    """Edits a server's version, prints the result, and returns the new version's ref."""
    from service.schemas.edits import documents

    text = json.dumps({"edits": documents(request.edits), **options})
    body: dict[str, Any] = {"content": text}
    if request.samples is not None:
        body = {"files": {"request": ("edits.json", text), "samples": ("samples.npz", request.samples.read_bytes())}}
    reply = client.change("POST", "models", ref, "edit", key=key, **body)
    version = client.document(reply, "name", "version", "aliases", "diff", "comparison")
    made = f"{version['name']}:{version['version']}"
    if as_json:
        say_json(reply.content)
        return made
    if version["version"] is None:
        say("a dry run: nothing was stored")
    else:
        say(f"{made} published; {LIVE} -> {alias_target(version['aliases'][LIVE])}")
    say_columns(edit_rows(version))
    return made
