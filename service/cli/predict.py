"""ortserve predict."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from service.cli.inputs import NPZ, request_body
from service.cli.options import DEFAULT_URL, Key, Ref, Url, connect
from service.cli.saving import put_in_place, scratch_near, write_chunks
from service.cli.terminal import say_json


def predict(
    ref: Ref,
    source: Annotated[
        str,
        typer.Argument(
            metavar="INPUT",
            help="A .json, .npy or .npz file, - for standard input, or JSON: the inputs, or a whole request.",
        ),
    ],
    outputs: Annotated[
        list[str] | None, typer.Option(metavar="NAME,...", help="Only these outputs; may be repeated.")
    ] = None,
    timeout_ms: Annotated[float | None, typer.Option(metavar="MS", help="The request's deadline.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE.npz", dir_okay=False, help="Save the outputs as npz.")
    ] = None,
    sequence: Annotated[str | None, typer.Option(metavar="ID", help="Take a turn of this sequence.")] = None,
    start: Annotated[bool, typer.Option("--start", help="Begin the sequence with this turn.")] = False,
    end: Annotated[bool, typer.Option("--end", help="End the sequence after this turn.")] = False,
    turn: Annotated[int | None, typer.Option(metavar="N", min=0, help="The turn's number, to be checked.")] = None,
    url: Url = DEFAULT_URL,
    key: Key = None,
) -> None:
    """Ask for a prediction, and print the reply as JSON."""
    if sequence is None and (start or end or turn is not None):
        raise typer.BadParameter("--start, --end and --turn belong to a sequence; give its id", param_hint="--sequence")
    client = connect(url, key)
    step = {
        "sequence_id": sequence,
        "sequence_start": start or None,
        "sequence_end": end or None,
        "sequence_turn": turn,
    }
    flags = {"model": ref, "outputs": outputs or None, "timeout_ms": timeout_ms, **step}
    query = {field: value for field, value in flags.items() if value is not None}
    content, media_type = request_body(source, overridden=[*query, "sequence"] if sequence else query)
    headers = {"Content-Type": media_type, "Accept": "application/json" if output is None else NPZ}
    with client.stream("POST", "predict", params=query, headers=headers, content=content) as reply:
        if output is None:
            reply.read()
            client.document(reply, "outputs")
            say_json(reply.content)
            return
        if reply.headers.get("content-type") != NPZ:
            raise client.stranger(reply)
        with scratch_near(output) as scratch:
            put_in_place({output: write_chunks(scratch / "outputs", reply.iter_bytes())}, overwrite=True)
    envelope: dict[str, Any] = {
        "model": reply.headers["x-model"],
        "version": int(reply.headers["x-model-version"]),
        "device": reply.headers["x-device"],
    }
    if reason := reply.headers.get("x-fallback-reason"):
        envelope["fallback_reason"] = reason
    if number := reply.headers.get("x-sequence-turn"):
        envelope["turn"] = int(number)
    say_json(json.dumps(envelope, separators=(",", ":")).encode())
