"""The ortserve command. Exit status: 0, 1 for a refusal, 2 for wrong usage."""

from typing import Annotated

import typer

from service import __version__
from service.cli.serve import serve

app = typer.Typer(
    help="Serve ONNX models. The device, the batch and the pool change the speed, never the answer.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(serve)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"ortserve {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


def main() -> None:
    app(prog_name="ortserve")
