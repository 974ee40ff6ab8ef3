"""What the commands print: results on standard output, and all else on standard error."""

import io
import re
import sys
from collections.abc import Iterable, Sequence

import typer

_CONTROLS_THAT_JSON_ALLOWS = re.compile(rb"\x7f|\xc2[\x80-\x9f]")


class CliError(Exception):
    """Ends the command with status 1. The message names the cause and the remedy."""


def printable(text: object) -> str:
    """Escapes control characters, since names and messages may come from untrusted models."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(text))


def say(text: str) -> None:
    typer.echo(printable(text))


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        typer.echo(f"warning: {printable(warning)}", err=True)


def complain(error: object) -> None:
    typer.echo(f"error: {printable(error)}", err=True)


def say_json(document: bytes) -> None:
    """Prints the JSON without parsing it, so that no number is rounded again."""
    typer.echo(_CONTROLS_THAT_JSON_ALLOWS.sub(lambda found: b"\\u%04x" % found[0][-1], document))


def say_columns(rows: Sequence[Sequence[object]]) -> None:
    """Prints aligned columns. They are never wrapped or cut, so that grep finds whole names."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def escape_what_cannot_be_encoded() -> None:
    # It is None in a daemon that was started with standard output closed.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
