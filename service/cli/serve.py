"""ortserve serve."""

import gc
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from service.cli.model_files.startup import find_models
from service.cli.options import ModelFile
from service.cli.terminal import complain
from service.core.assets import ModelFiles
from service.core.errors import StartupError

if TYPE_CHECKING:
    from service.core.config import Config
    from service.workers.context import WorkerContext

# At the default of 700, imports would trigger hundreds of collections, and so would the requests in flight.
_OBJECTS_BETWEEN_COLLECTIONS = 10_000
# At the default of 5 ms, a thread that parses a large body would delay each loop iteration by that long.
_SECONDS_BETWEEN_THREAD_SWITCHES = 0.0005


def serve(
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME=]MODEL.onnx | [NAME=]FOLDER | [NAME=]hf://ORG/REPO", help="Models to publish at start."
        ),
    ] = None,
    file: ModelFile = None,
    config: Annotated[
        Path | None, typer.Option(envvar="ORTSERVE_CONFIG", help="A YAML file of settings, as config.yaml.")
    ] = None,
    host: Annotated[str | None, typer.Option(help="The address to listen on.", show_default="127.0.0.1")] = None,
    port: Annotated[
        str | None, typer.Option(metavar="PORT", help="The port; 0 takes a free one.", show_default="8000")
    ] = None,
    grpc_port: Annotated[
        str | None, typer.Option(metavar="PORT", help="Also serve gRPC, on this port; 0 takes a free one.")
    ] = None,
    store: Annotated[
        str | None, typer.Option(help="A folder, or s3://BUCKET/PREFIX.", show_default="ortserve-store")
    ] = None,
    triton_repository: Annotated[
        str | None, typer.Option(metavar="DIR", help="A Triton model repository, to serve as it is.")
    ] = None,
    workers: Annotated[
        str | None, typer.Option(metavar="N", help="Processes that share the port.", show_default="1")
    ] = None,
    device: Annotated[str | None, typer.Option(help="auto, cpu or gpu.", show_default="auto")] = None,
    provider: Annotated[
        str | None, typer.Option(metavar="NAME", help="A GPU provider, as `doctor` lists it.", show_default="auto")
    ] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Turn off the routes that change state.")] = False,
    republish: Annotated[
        bool, typer.Option("--republish", help="Make the models named here live, even if they were published before.")
    ] = False,
) -> None:
    """Serve the models in the store and those named here."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    sys.setswitchinterval(_SECONDS_BETWEEN_THREAD_SWITCHES)
    # On import, numpy's BLAS starts a spinning thread for each core, and the server multiplies no matrices with it.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imported late, so that the client commands start quickly.
    from service.core.config import load_config
    from service.workers.context import inherited_context
    from service.workers.startup import inherited_config

    flags = {
        "host": host,
        "port": port,
        "grpc_port": grpc_port,
        "store": store,
        "triton_repository": triton_repository,
        "workers": workers,
        "device": device,
        "provider": provider,
        "read_only": read_only or None,
        "republish": republish or None,
    }
    if config is not None:
        # The file may hold keys, and the sandbox denies access to the file that this variable names.
        os.environ["ORTSERVE_CONFIG"] = str(config)
    context = inherited_context()
    try:
        settings = load_config(config, os.environ, flags) if context is None else inherited_config(context)
        # Once they are published, the files may move.
        startup_files = find_models(models or [], file) if context is None or context.publishes_startup_models else {}
    except StartupError as error:
        raise _stop(error, status=2) from None

    try:
        status = _run(settings, startup_files, context)
    except StartupError as error:
        raise _stop(error, status=1) from None
    # An ordinary exit would wait for any run that is stuck inside one node.
    os._exit(status)


def _run(settings: "Config", startup_files: dict[str, ModelFiles], inherited: "WorkerContext | None") -> int:
    from service.core import logs
    from service.core.config import ignored_variables
    from service.transport.tls import tls_context
    from service.workers.startup import begin_as_worker, start_supervised

    logs.configure(settings.log_level, settings.log_format)
    # Checked here, so that a bad file gives one clear error and not one from each worker.
    tls_context(settings)
    for variable in () if inherited else ignored_variables(os.environ):
        logs.warning("a variable is not a setting, and is ignored", variable=variable)
    context = inherited or start_supervised(settings, bool(startup_files or settings.triton_repository))
    begin_as_worker(context)
    # Imported only now, since onnxruntime starts threads, which a fork would lose.
    from service import app

    return app.serve(settings, startup_files, context)


def _stop(error: StartupError, status: int) -> typer.Exit:
    complain(error)
    return typer.Exit(status)
