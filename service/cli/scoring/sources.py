"""Reads a table's file in blocks, and converts each to the model's feeds."""

import gzip
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from service.cli.inputs import JSON_LINES, table_type
from service.cli.terminal import warn
from service.codecs.json_text import parse_data
from service.codecs.tables.cells import feeds_from_table, joined
from service.codecs.tables.columns import Header, layout_of
from service.codecs.tables.csv_text import CsvReader
from service.codecs.tables.formats import CSV, PARQUET
from service.codecs.tables.numerals import Numerals
from service.codecs.tables.reading import reading, used_columns
from service.codecs.tables.records import feeds_from_records
from service.core.errors import Invalid, Unreadable, quote
from service.core.tensors import Feeds, Signature

# A block is one piece for a quick model with the default queue. Parquet is quicker to read several at once.
_BLOCK_ROWS = 6144
_BATCH_ROWS, _BATCH_BYTES = 4 * _BLOCK_ROWS, 2**23
_READ_BYTES = 2**18


class Block(NamedTuple):
    first_row: int
    rows: int
    feeds: Feeds
    kept: dict[str, pa.Array]
    # Its share of the file, for the progress bar.
    share: float


def read_blocks(path: Path, signature: Signature, keep: Sequence[str]) -> Iterator[Block]:
    """Rows are counted from 1, without the header."""
    media_type, size = table_type(path), max(1, path.stat().st_size)
    with path.open("rb") as raw, reading(media_type or CSV):
        file: Any = gzip.GzipFile(fileobj=raw) if path.suffix.lower() == ".gz" else raw
        total_rows = 0
        if media_type == JSON_LINES:
            blocks = _json_lines(file, signature, keep)
        elif media_type == CSV:
            reader = CsvReader(file, signature)
            blocks = _converted(iter(reader), signature, keep, reader.numerals)
        else:
            tables, total_rows = _parquet(raw, signature, keep) if media_type == PARQUET else (_arrow(raw), 0)
            blocks = _converted(tables, signature, keep, Numerals())
        position = 0
        for block in blocks:
            share = block.rows / total_rows if total_rows else (raw.tell() - position) / size
            position = raw.tell()
            yield from _split(block, share)
        if media_type == CSV and reader.skipped_rows:
            text = f"rows of empty cells were skipped ({reader.skipped_rows}), so the output has fewer than the file"
            warn([f"{text}; match the rows by a column in --keep"])


def _split(block: Block, share: float) -> Iterator[Block]:
    for start in range(0, block.rows, _BLOCK_ROWS):
        rows, part = min(_BLOCK_ROWS, block.rows - start), slice(start, start + _BLOCK_ROWS)
        feeds, kept = ({name: each[part] for name, each in columns.items()} for columns in (block.feeds, block.kept))
        yield Block(block.first_row + start, rows, feeds, kept, share * rows / block.rows)


def _converted(
    tables: Iterator[pa.Table], signature: Signature, keep: Sequence[str], numerals: Numerals
) -> Iterator[Block]:
    first_row, layout, kept_at = 1, None, []
    for table in tables:
        if layout is None:
            header = Header(table.column_names)
            layout, kept_at = layout_of(header, signature), _find_kept(header, keep)
        for start in range(0, len(table), _BATCH_ROWS):
            part = table.slice(start, _BATCH_ROWS)
            kept = {part.column_names[at]: joined(part.column(at)) for at in kept_at}
            yield Block(first_row, len(part), feeds_from_table(part, layout, signature, numerals, first_row), kept, 0)
            first_row += len(part)


def _find_kept(header: Header, keep: Sequence[str]) -> list[int]:
    # A comma separates names, unless it is part of one.
    names = [name for each in keep for name in ([each] if each in header else each.split(","))]
    try:
        return header.find(names)
    except Invalid as error:
        raise error.within("for --keep,") from None


def _parquet(raw: BinaryIO, signature: Signature, keep: Sequence[str]) -> tuple[Iterator[pa.Table], int]:
    # Without a buffer size, pyarrow reads each column of a row group whole.
    file = pq.ParquetFile(raw, buffer_size=_READ_BYTES, pre_buffer=False)
    header, metadata = Header(file.schema_arrow.names), file.metadata
    wanted = {
        *used_columns(header, layout_of(header, signature)),
        *(header.names[at] for at in _find_kept(header, keep)),
    }
    leaves = [leaf for leaf, path in enumerate(file.reader.column_paths) if path[0] in wanted]
    groups = range(metadata.num_row_groups)
    stored = sum(metadata.row_group(group).column(leaf).total_uncompressed_size for group in groups for leaf in leaves)
    rows = max(1, min(_BATCH_ROWS, _BATCH_BYTES * metadata.num_rows // max(1, stored)))
    batches = (
        batch for group in groups for batch in file.reader.iter_batches(rows, [group], leaves, use_threads=False)
    )
    return map(pa.table, batches), metadata.num_rows


def _arrow(raw: BinaryIO) -> Iterator[pa.Table]:
    is_file = raw.read(6) == b"ARROW1"
    raw.seek(0)
    if not is_file:
        return map(pa.table, pa.ipc.open_stream(raw))
    file = pa.ipc.open_file(raw)
    return (pa.table(file.get_batch(index)) for index in range(file.num_record_batches))


def _json_lines(file: BinaryIO, signature: Signature, keep: Sequence[str]) -> Iterator[Block]:
    first_row = 1
    while lines := file.readlines(_READ_BYTES):
        if not (records := [_record(line, row) for row, line in enumerate(filter(bytes.strip, lines), first_row)]):
            continue
        feeds, names = feeds_from_records(records, signature, first_row), list(records[0])
        kept = {
            names[at]: pa.array([each.get(names[at]) for each in records]) for at in _find_kept(Header(names), keep)
        }
        yield Block(first_row, len(records), feeds, kept, 0)
        first_row += len(records)


def _record(line: bytes, row: int) -> dict[str, Any]:
    try:
        record = parse_data(line)
    except Unreadable:
        record = None
    if type(record) is not dict:
        text = quote(line.decode(errors="replace").strip())
        raise Unreadable("invalid_table", f"row {row}, {text}, is not a JSON object; write one on each line")
    return record
