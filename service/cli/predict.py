"""ortserve predict."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from service.cli.inputs import NPZ, request_body, table_type
from service.cli.options import DEFAULT_URL, Key, Ref, Url, connect
from service.cli.saving import put_in_place, scratch_near, write_chunks
from service.cli.terminal import say_json
from service.codecs.tables.formats import require_pyarrow


def predict(
    ref: Ref,
    source: Annotated[
        str | None,
        typer.Argument(
            metavar="INPUT",
            help="A .json, .npy or .npz file, a table (.csv, .tsv, .parquet, .arrow, .jsonl), an image, "
            "- for standard input, or JSON: the inputs, or a whole request.",
        ),
    ] = None,
    text: Annotated[
        list[str] | None, typer.Option("--text", metavar="TEXT", help="A text in place of INPUT; may be repeated.")
    ] = None,
    text_column: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Send this column of a table as texts.")
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN,...", help="Copy these columns of a table to the output; may be repeated."),
    ] = None,
    outputs: Annotated[
        list[str] | None, typer.Option(metavar="NAME,...", help="Only these outputs; may be repeated.")
    ] = None,
    timeout_ms: Annotated[float | None, typer.Option(metavar="MS", help="The request's deadline.")] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            dir_okay=False,
            help="Save the outputs as a table, by its suffix, or else as npz.",
        ),
    ] = None,
    sequence: Annotated[str | None, typer.Option(metavar="ID", help="Take a turn of this sequence.")] = None,
    start: Annotated[bool, typer.Option("--start", help="Begin the sequence with this turn.")] = False,
    end: Annotated[bool, typer.Option("--end", help="End the sequence after this turn.")] = False,
    turn: Annotated[int | None, typer.Option(metavar="N", min=0, help="The turn's number, to be checked.")] = None,
    url: Url = DEFAULT_URL,
    key: Key = None,
) -> None:
    """Ask for a prediction, and print the reply as JSON, or as CSV for a table."""
    if sequence is None and (start or end or turn is not None):
        raise typer.BadParameter("--start, --end and --turn belong to a sequence; give its id", param_hint="--sequence")
    if (source is None) == (not text):
        raise typer.BadParameter("give either INPUT or --text", param_hint="INPUT")
    table = Path(source) if source and table_type(Path(source)) and os.path.exists(source) else None  # noqa: PTH110
    if table is None and (keep or text_column):
        raise typer.BadParameter("--keep and --text-column need a table's file, such as rows.csv", param_hint="INPUT")
    if table is not None and sequence is not None:
        raise typer.BadParameter(
            "a table is sent in pieces, so it cannot be one turn; send JSON", param_hint="--sequence"
        )
    if table is not None and output is not None and output.exists() and output.samefile(table):
        raise typer.BadParameter("the answers would replace the table; name another file", param_hint="--output")
    reply_type = _reply_type(output, is_scoring=table is not None)
    client = connect(url, key)
    step = {
        "sequence_id": sequence,
        "sequence_start": start or None,
        "sequence_end": end or None,
        "sequence_turn": turn,
    }
    flags = {"model": ref, "outputs": outputs or None, "timeout_ms": timeout_ms, **step}
    query = {field: value for field, value in flags.items() if value is not None}
    if table is not None:
        require_pyarrow()
        from service.cli.scoring.command import score_file

        score_file(client, query, table, output, keep or [], text_column)
        return
    if source is None:
        content, media_type = json.dumps({"text": text}).encode(), "application/json"
    else:
        content, media_type = request_body(source, overridden=[*query, "sequence"] if sequence else query)
    headers = {"Content-Type": media_type, "Accept": reply_type}
    with client.stream("POST", "predict", params=query, headers=headers, content=content) as reply:
        if output is None:
            reply.read()
            client.document(reply, "outputs")
            say_json(reply.content)
            return
        if reply.headers.get("content-type", "").partition(";")[0] != reply_type:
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


def _reply_type(output: Path | None, is_scoring: bool) -> str:
    """Refuses a file name that promises another format than the file would have."""
    if output is None:
        return "application/json"
    media_type, suffix = table_type(output), output.suffix.lower()
    if is_scoring and (media_type is None or suffix in (".gz", ".tsv", ".tab")):
        raise typer.BadParameter("end its name in .csv, .parquet, .arrow, .arrows or .jsonl", param_hint="--output")
    if not is_scoring and media_type is not None and suffix not in (".csv", ".parquet", ".pq", ".arrows"):
        raise typer.BadParameter("end its name in .npz, .csv, .parquet or .arrows", param_hint="--output")
    return media_type or NPZ
