"""Scores a file with one version of a model. The output appears only once it is whole."""

import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa

from service.cli.client import Client
from service.cli.inputs import JSON_LINES, table_type
from service.cli.progress import scoring
from service.cli.saving import put_in_place, scratch_near
from service.cli.scoring.scorer import PIECES_AT_ONCE, Scorer
from service.cli.scoring.sinks import table_writer
from service.cli.scoring.sources import Block, read_blocks
from service.cli.terminal import CliError, printable, say_json
from service.codecs.tables.formats import CSV
from service.core.columns import with_columns
from service.core.errors import ServiceError, quote
from service.core.tensors import Signature, Spec

# The rest of the model's queue is left to other callers.
_SHARE_OF_QUEUE = 0.75


class _NoPandas:
    """An import hook. pyarrow imports pandas if it can, which would take a quarter of the command's start."""

    @staticmethod
    def find_spec(name: str, path: object, target: object = None, /) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name=name)


def score_file(
    client: Client,
    query: dict[str, Any],
    source: Path,
    output: Path | None,
    keep: Sequence[str],
    text_column: str | None,
) -> None:
    """Without `output`, it prints a CSV."""
    target = output or Path(tempfile.gettempdir(), "scored.csv")
    # Only JSON Lines needs it, for a kept column of nanoseconds.
    if table_type(target) != JSON_LINES:
        sys.meta_path.insert(0, _NoPandas)
    with client.keeping_connections(), scratch_near(target) as scratch:
        described = client.document(
            client.call("GET", "models", query["model"]), "name", "version", "inputs", "settings"
        )
        name, version = described["name"], described["version"]
        # An alias may move, or have several versions.
        query = query | {"model": f"{name}:{version}"}
        most_rows = max(1, int(described["settings"]["max_queue_rows"] * _SHARE_OF_QUEUE / PIECES_AT_ONCE))
        blocks, rows = _blocks(source, _signature(described, text_column), keep), 0
        writer = table_writer(scratch / "table", table_type(target) or CSV, target.suffix.lower() == ".arrows")
        with writer as write, scoring(printable(source.name)) as advance:
            scorer = Scorer(client, query, text_column is not None, most_rows, advance)
            with closing(scorer.score(blocks)) as scored:
                for block, answers in scored:
                    write(_with_kept(block, answers))
                    rows += block.rows
        if not rows:
            raise CliError(f"{source} has no rows; give a table with at least one")
        if output is None:
            with (scratch / "table").open("rb") as file:
                shutil.copyfileobj(file, sys.stdout.buffer)
            return
        put_in_place({output: scratch / "table"}, overwrite=True)
    say_json(
        orjson.dumps({"model": name, "version": version, "device": ",".join(sorted(scorer.devices)), "rows": rows})
    )


def _signature(described: dict[str, Any], text_column: str | None) -> Signature:
    if text_column is not None:
        return Signature((Spec(text_column, "string", (None,)),), ())
    inputs = []
    for port in described["inputs"]:
        # The server checks the number of rows, in the pieces that it gets.
        shape = (None, *port["shape"][1:]) if port["shape"] else None if port["shape"] is None else ()
        inputs.append(Spec(port["name"], port["dtype"], shape, has_default=port["optional"]))
    return with_columns(Signature(tuple(inputs), ()), described["settings"].get("columns"))


def _blocks(source: Path, signature: Signature, keep: Sequence[str]) -> Iterator[Block]:
    try:
        yield from read_blocks(source, signature, keep)
    except (ServiceError, OSError) as error:
        raise CliError(f"{source}: {error}") from None


def _with_kept(block: Block, scores: pa.Table) -> pa.Table:
    for name in block.kept.keys() & set(scores.column_names):
        raise CliError(f"the kept column {quote(name)} has the name of an output; rename it, or name other --outputs")
    return pa.table([*block.kept.values(), *scores.columns], [*block.kept, *scores.column_names])
