"""A body of CSV, Parquet or Arrow as a model's feeds. All of it is too slow for the event loop."""

import io
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from service.codecs.json_numbers import count_byte
from service.codecs.tables.cells import feeds_from_table
from service.codecs.tables.columns import Header, Layout, layout_of
from service.codecs.tables.csv_text import CsvReader
from service.codecs.tables.formats import ARROW, CSV, PARQUET, TableBody, check_column_count
from service.codecs.tables.numerals import Numerals
from service.codecs.tables.sizes import arrow_bytes, cell_bytes, parquet_bytes
from service.core.errors import TooLarge, Unreadable, quote
from service.core.tensors import Feeds, Signature

_ARROW_FILE_MAGIC = re.compile(rb"ARROW1\0{2,58}")
# A cell's offset in its column, and its number in the feeds.
_CSV_CELL_BYTES = 12


@contextmanager
def reading(media_type: str) -> Iterator[None]:
    """Turns pyarrow's errors into ours."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError, struct.error, OverflowError, EOFError, zlib.error) as error:
        name = {CSV: "CSV", PARQUET: "Parquet", ARROW: "Arrow"}.get(media_type, media_type)
        text = f"the table cannot be read as {name} ({quote(str(error))}); check its format, and that it is whole"
        raise Unreadable("invalid_table", text) from None


def decoded_bytes(body: TableBody) -> int:
    """Estimates the memory for decoding, before the model says which of the columns it needs."""
    with reading(body.media_type):
        if body.media_type == CSV:
            cells = sum(count_byte(body.content, byte) for byte in (b",", b";", b"\t", b"|", b"\n"))
            size = len(body.content) + _CSV_CELL_BYTES * cells
        elif body.media_type == PARQUET:
            file = _open_parquet(body)
            size = parquet_bytes(file, range(file.metadata.num_columns))
        else:
            _require_room(size := arrow_bytes(_stream(body)), body)
    return min(size, body.most_bytes)


def feeds_from_body(body: TableBody, signature: Signature) -> Feeds:
    with reading(body.media_type):
        if body.media_type == CSV:
            return _from_csv(body, signature)
        table, layout = (_read_parquet if body.media_type == PARQUET else _read_arrow)(body, signature)
        columns = [table.column(at) for positions in layout.values() for at in positions]
        for column in columns:
            column.validate(full=True)
        _require_room(sum(cell_bytes(chunk) for column in columns for chunk in column.chunks), body)
        return feeds_from_table(table, layout, signature, Numerals())


def used_columns(header: Header, layout: Layout) -> list[str]:
    return [header.names[at] for positions in layout.values() for at in positions]


def _from_csv(body: TableBody, signature: Signature) -> Feeds:
    reader, tables, size = CsvReader(io.BytesIO(body.content), signature), [], 0
    names = used_columns(reader.header, reader.layout)
    for table in reader:
        tables.append(table.select(names))
        for spec, positions in reader.layout.items():
            chunks = (chunk for at in positions for chunk in table.column(at).chunks)
            size += sum(map(cell_bytes, chunks)) if spec.dtype == "string" else 8 * len(table) * len(positions)
        _require_room(size, body)
    return feeds_from_table(pa.concat_tables(tables), layout_of(Header(names), signature), signature, reader.numerals)


def _read_parquet(body: TableBody, signature: Signature) -> tuple[pa.Table, Layout]:
    file = _open_parquet(body)
    header = Header(file.schema_arrow.names)
    names = used_columns(header, layout_of(header, signature))
    wanted = set(names)
    leaves = [leaf for leaf, path in enumerate(file.reader.column_paths) if path[0] in wanted]
    _require_room(parquet_bytes(file, leaves), body)
    # Texts stay in their dictionaries until their repeats are counted.
    groups = [file.metadata.row_group(index) for index in range(file.metadata.num_row_groups)]
    texts = [leaf for leaf in leaves if file.schema.column(leaf).physical_type == "BYTE_ARRAY"]
    shared = [
        leaf for leaf in texts if not any("DELTA" in name for group in groups for name in group.column(leaf).encodings)
    ]
    reader = pq.ParquetFile(pa.BufferReader(body.content), metadata=file.metadata, read_dictionary=shared).reader
    paths = reader.column_paths
    # pyarrow expands the dictionary of a type such as JSON all the same, and each cell may repeat the longest text.
    extended = {each.name for each in reader.schema_arrow if "extension<" in str(each.type)}
    chunks = (group.column(leaf) for leaf in shared if paths[leaf][0] in extended for group in groups)
    _require_room(sum(each.num_values * each.total_uncompressed_size for each in chunks), body)
    parts = [reader.read_row_group(index, leaves, use_threads=False) for index in range(len(groups))]
    table = pa.concat_tables(parts) if parts else reader.read_all(leaves, use_threads=False)
    return table, layout_of(Header(table.column_names), signature)


def _read_arrow(body: TableBody, signature: Signature) -> tuple[pa.Table, Layout]:
    _require_room(arrow_bytes(stream := _stream(body)), body)
    reader = pa.ipc.open_stream(stream, options=pa.ipc.IpcReadOptions(use_threads=False))
    check_column_count(len(reader.schema))
    layout = layout_of(Header(reader.schema.names), signature)
    return reader.read_all(), layout


def _open_parquet(body: TableBody) -> pq.ParquetFile:
    file = pq.ParquetFile(pa.BufferReader(body.content))
    check_column_count(file.metadata.num_columns)
    return file


def _stream(body: TableBody) -> pa.Buffer:
    """Arrow's file format is its stream format between a magic number and an index."""
    magic = _ARROW_FILE_MAGIC.match(body.content)
    return pa.py_buffer(body.content).slice(magic.end() if magic else 0)


def _require_room(size: int, body: TableBody) -> None:
    if size > body.most_bytes:
        raise TooLarge(
            "body_too_large",
            f"the table may take over {body.most_bytes} bytes once decoded; "
            "send it in pieces, as `ortserve predict` does, or raise max_body_mb",
        )
