"""The arguments that the commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from service.core.errors import quote
from service.core.names import LIVE, KeptKind, check_alias, check_model_name, parse_ref

if TYPE_CHECKING:
    from service.cli.client import Client

DEFAULT_URL = "http://127.0.0.1:8000"
MODEL_SUFFIXES = (".onnx", ".onnxtxt", ".onnxtext")


# Quoting alone is not enough: the server decodes %2F before it routes, so `iris/aliases/x` would reach an alias.
def _check(require: Callable[[str], object]) -> Callable[[str], str]:
    def callback(text: str) -> str:
        require(text)
        return text

    return callback


Name = Annotated[str, typer.Argument(metavar="NAME", help="The model's name.", callback=_check(check_model_name))]
Alias = Annotated[str, typer.Argument(metavar="ALIAS", help="Such as live or staging.", callback=_check(check_alias))]
Ref = Annotated[
    str, typer.Argument(metavar="REF", help="NAME, NAME:VERSION or NAME:ALIAS.", callback=_check(parse_ref))
]
FileOrRef = Annotated[
    str, typer.Argument(metavar="FILE_OR_REF", help="A model's file, which needs no server, or a server's version.")
]
Url = Annotated[str, typer.Option("--url", envvar="ORTSERVE_URL", metavar="URL", help="The server.")]
Key = Annotated[
    str | None,
    typer.Option(
        "--key",
        metavar="KEY",
        help="The admin or predict key; else ORTSERVE_ADMIN_KEY or ORTSERVE_PREDICT_KEY, or either with _FILE.",
    ),
]
ModelFile = Annotated[
    str | None,
    typer.Option(
        "--file",
        metavar="PATH",
        help="The model to take from the folder or repository.",
        show_default="model.onnx or onnx/model.onnx",
    ),
]
Kept = Annotated[
    KeptKind | None,
    typer.Option(metavar="KIND", help="Use the real requests that the server has kept: recent or disagreed."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the server's JSON.")]


def names_a_file(source: str) -> bool:
    """Whether the argument is a model's file and not a ref. Raises if it is neither."""
    path = Path(source)
    if path.is_file():
        return True
    if "/" in source or path.suffix.lower() in MODEL_SUFFIXES:
        raise typer.BadParameter(f"there is no file {quote(source)}; a server's version is written NAME or NAME:{LIVE}")
    parse_ref(source)
    return False


def check_kept(kept: str | None, has_version: bool, has_other_inputs: bool) -> None:
    if kept and not has_version:
        raise typer.BadParameter(
            "it is for a server's version; for a file, use `ortserve requests`", param_hint="--kept"
        )
    if kept and has_other_inputs:
        raise typer.BadParameter("it takes the place of other inputs; give only one", param_hint="--kept")


def connect(url: str, key: str | None) -> "Client":
    # Imported late, so that the server's process never holds httpx.
    from service.cli.client import Client

    return Client(url, key)
