"""ortserve push."""

from pathlib import Path
from typing import Annotated

import typer

from service.cli.model_files import hub
from service.cli.model_files.folder import LocalFolder, read_folder
from service.cli.model_files.upload import UploadBody
from service.cli.options import DEFAULT_URL, AsJson, Key, ModelFile, Name, Url, connect
from service.cli.terminal import say, say_json
from service.cli.views import alias_target
from service.core.assets import ModelFiles
from service.core.errors import quote
from service.core.names import LIVE


def _regular_file(path: Path | None) -> Path | None:
    if path is not None and not path.is_file():
        raise typer.BadParameter(f"{quote(str(path))} is a pipe or a device; save it to a file first")
    return path


def push(
    name: Name,
    source: Annotated[
        str,
        typer.Argument(
            metavar="FILE | FOLDER | hf://ORG/REPO",
            help="Binary ONNX or ONNX text, a model's folder, or a repository of the hub.",
        ),
    ],
    file: ModelFile = None,
    samples: Annotated[
        Path | None,
        typer.Option(
            exists=True, dir_okay=False, callback=_regular_file, help="An npz of real inputs, for checks and warm-up."
        ),
    ] = None,
    activate: Annotated[
        bool | None,
        typer.Option(
            "--activate/--no-activate",
            help="Whether the version becomes live.",
            show_default="live, or refused if that would break callers",
        ),
    ] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A setting; may be repeated.")
    ] = None,
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    key: Key = None,
) -> None:
    """Upload a model, with its weights and assets, as a new version."""
    from service.cli.progress import transfer

    query = [_setting(text) for text in settings or []]
    query += [] if activate is None else [("activate", str(activate).lower())]
    client = connect(url, key)
    body = UploadBody(_model_files(source, file), samples)
    with transfer(f"push {name}", body.size, afterwards=f"the server is checking {name}") as counted:
        reply = client.change("POST", "models", name, params=query, headers=body.headers, content=lambda: counted(body))
    version = client.document(reply, "version", "aliases", "devices")
    if as_json:
        say_json(reply.content)
        return
    outcome = "published" if reply.status_code == 201 else "unchanged"
    devices = ", ".join(version["devices"])
    say(f"{name}:{version['version']} {outcome}, on {devices}; {LIVE} -> {alias_target(version['aliases'][LIVE])}")


def _model_files(source: str, file: str | None) -> ModelFiles:
    if source.startswith(hub.SCHEME):
        return hub.download(hub.parse_address(source), file)
    # An unset shell variable must not come to mean the working folder.
    if not source or not (path := Path(source)).exists():
        raise typer.BadParameter(f"{quote(source)} does not exist; name a file, a folder or {hub.SCHEME}ORG/REPO")
    if path.is_dir():
        return read_folder(LocalFolder(path), file)
    if file is not None:
        raise typer.BadParameter(f"{quote(source)} is not a folder to choose from", param_hint="--file")
    _regular_file(path)
    return ModelFiles(path)


def _setting(text: str) -> tuple[str, str]:
    key, has_value, value = text.partition("=")
    if not key or not has_value:
        raise typer.BadParameter(f"{quote(text)} is not KEY=VALUE; write it as device=cpu", param_hint="--set")
    return key, value
