"""ortserve pull."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from service.cli.options import DEFAULT_URL, MODEL_SUFFIXES, Key, Ref, Url, connect
from service.cli.saving import put_in_place, scratch_near, unpack, write_chunks
from service.cli.terminal import say
from service.core.names import parse_ref

if TYPE_CHECKING:
    from service.cli.client import Client


def pull(
    ref: Ref,
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            metavar="PATH",
            help="A file, a folder, or - for standard output.",
            show_default="NAME-VERSION.onnx; with external weights or assets, NAME-VERSION/model.onnx",
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace files that have other content.")] = False,
    url: Url = DEFAULT_URL,
    key: Key = None,
) -> None:
    """Download a version with its weights and assets, as uploaded."""
    if output == "-" and sys.stdout.isatty():
        raise typer.BadParameter("a model is not for the terminal; redirect the output", param_hint="-o")
    if (target := download(connect(url, key), ref, output, force)) is not None:
        say(str(target))


def download(client: "Client", ref: str, output: str | None, force: bool) -> Path | None:
    """Downloads a version, and returns the path of its model file, or None for standard output."""
    from service.cli.progress import transfer

    with client.stream("GET", "models", ref, "file") as reply:
        version, size = (reply.headers.get(name, "") for name in ("x-model-version", "x-files-bytes"))
        if not (version.isdecimal() and size.isdecimal()):
            raise client.stranger(reply)
        name = parse_ref(ref).name
        is_zip = reply.headers.get("content-type") == "application/zip"
        with transfer(f"pull {name}:{version}", int(size)) as counted:
            chunks = counted(reply.iter_bytes())
            if output == "-":
                sys.stdout.buffer.writelines(chunks)
                sys.stdout.buffer.flush()
                return None
            target = _target(output, f"{name}-{version}", is_zip)
            with scratch_near(target) as scratch:
                file = write_chunks(scratch / "download", chunks)
                is_unpacked = is_zip and target.suffix.lower() != ".zip"
                put_in_place(unpack(file, target) if is_unpacked else {target: file}, overwrite=force)
    return target


def _target(output: str | None, stem: str, is_zip: bool) -> Path:
    if not output:
        # Versions of a model name their files alike, so each gets a folder.
        return Path(stem, "model.onnx") if is_zip else Path(f"{stem}.onnx")
    path = Path(output)
    is_folder = output.endswith("/") or path.is_dir()
    if not is_zip:
        return path / f"{stem}.onnx" if is_folder else path
    return path / "model.onnx" if is_folder or path.suffix.lower() not in (*MODEL_SUFFIXES, ".zip") else path
