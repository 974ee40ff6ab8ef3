"""The ortserve command. Exit status: 0, 1 for a refusal or a failed assertion, 2 for wrong usage."""

import sys
from typing import Annotated

import typer

from service import __version__
from service.cli.serve import serve
from service.cli.terminal import CliError, complain, escape_what_cannot_be_encoded
from service.core.errors import ServiceError, StartupError

app = typer.Typer(
    help="Serve ONNX models. The device, the batch and the pool change the speed, never the answer.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    # Plain help needs no rich, and leaves the brackets in usage lines alone.
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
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
    escape_what_cannot_be_encoded()
    if sys.argv[1:2] != ["serve"]:
        # Imported late, so that a server's start does not pay for the other commands.
        from service.cli.tools import add_tools

        add_tools(app)
    try:
        app(prog_name="ortserve")
    except (CliError, ServiceError, StartupError, OSError) as error:
        complain(error)
        sys.exit(1)
