"""The flags that `run` and `compare` share, as the fields of a request."""

import base64
import re
from collections.abc import Iterable
from typing import Annotated, Any

import typer

from service.cli.inputs import read_argument, unreadable
from service.core.errors import ServiceError, quote
from service.core.names import DEVICE_CHOICES, DEVICE_PATTERN


def _device_name(text: str) -> str:
    if not re.fullmatch(DEVICE_PATTERN, name := text.strip().lower()):
        raise typer.BadParameter(f"{quote(text)} is not a device; use {DEVICE_CHOICES}")
    return name


Device = Annotated[str, typer.Option(metavar="DEVICE", help=f"{DEVICE_CHOICES}.", callback=_device_name)]
Input = Annotated[
    str | None,
    typer.Option(
        "--input",
        "-i",
        metavar="FILE",
        help="An npz (turn_N/ keys make turns), npy or JSON file, - for stdin, or JSON. The rest are generated.",
    ),
]
Symbols = Annotated[
    list[str] | None, typer.Option("--set", metavar="NAME=SIZE", help="A named dimension's size; may be repeated.")
]
Seed = Annotated[int, typer.Option(min=0, max=2**63 - 1, metavar="N", help="For generated inputs.")]
Turns = Annotated[int | None, typer.Option(min=1, max=10_000, metavar="N", help="Run the inputs this many times.")]
State = Annotated[
    list[str] | None,
    typer.Option(metavar="INPUT=OUTPUT", help="Carry an output into the next turn; may be repeated."),
]
Rtol = Annotated[float | None, typer.Option(min=0, metavar="X", help="The relative tolerance of floats.")]
Atol = Annotated[float | None, typer.Option(min=0, metavar="X", help="The absolute tolerance of floats.")]

_ARRAY_MAGIC = (b"\x93NUMPY", b"PK")
_REQUEST_FIELDS = {"inputs", "turns", "symbols", "model", "outputs", "timeout_ms"}


def pairs(texts: Iterable[str], flag: str, form: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for text in texts:
        name, _, value = (part.strip() for part in text.rpartition("="))
        if not name or not value:
            raise typer.BadParameter(f"{quote(text)} is not {form}", param_hint=flag)
        if found.setdefault(name, value) != value:
            raise typer.BadParameter(f"{quote(name)} is given twice, with different values; keep one", param_hint=flag)
    return found


def is_size(text: str) -> bool:
    return re.fullmatch(r"[0-9]{1,9}", text) is not None


def state_field(texts: list[str] | None) -> dict[str, str] | None:
    return pairs(_split(texts), "--state", "INPUT=OUTPUT, such as h0=hn") or None


def input_fields(source: str | None, symbols: list[str] | None, seed: int, turns: int | None) -> dict[str, Any]:
    form = "NAME=SIZE with a whole number, such as S=12"
    sizes = pairs(_split(symbols), "--set", form)
    for name, size in sizes.items():
        if not is_size(size):
            raise typer.BadParameter(f"{quote(f'{name}={size}')} is not {form}", param_hint="--set")
    fields = {} if source is None else _given(source)
    if turns is not None:
        if fields.keys() & {"turns", "inputs_file"}:
            raise typer.BadParameter(
                "it repeats generated or JSON inputs; in an npz, use turn_N/ keys", param_hint="--turns"
            )
        fields["turns"] = [fields.pop("inputs", {})] * turns
    if sizes:
        fields["symbols"] = {name: int(size) for name, size in sizes.items()}
    return fields | {"seed": seed}


def read_values(source: str, flag: str) -> tuple[str | None, Any]:
    """Returns (base64, None) for an npy or npz, and (None, the parsed document) for JSON."""
    from service.codecs.json_text import parse_document

    content, is_inline = read_argument(source)
    if is_inline and not source.lstrip().startswith(("{", "[")):
        raise typer.BadParameter(f"there is no file {quote(source)}; give a file, - or JSON", param_hint=flag)
    if content.startswith(_ARRAY_MAGIC):
        return base64.b64encode(content).decode(), None
    try:
        return None, parse_document(content)
    except ServiceError as error:
        raise unreadable(source, is_inline, error, flag) from None


def _given(source: str) -> dict[str, Any]:
    encoded, document = read_values(source, "--input")
    if encoded is not None:
        return {"inputs_file": encoded}
    # The whole body of a prediction request is accepted too.
    if isinstance(document, dict) and document.keys() <= _REQUEST_FIELDS and document.keys() & {"inputs", "turns"}:
        return {field: document[field] for field in ("inputs", "turns", "symbols") if field in document}
    return {"inputs": document}


def _split(texts: list[str] | None) -> list[str]:
    return [part for text in texts or () for part in (text.split(",") if text.count("=") > 1 else [text])]
