"""A run's outputs as a table, and tables as CSV, Parquet or Arrow."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from service.codecs.strings import require_text
from service.codecs.tables.formats import CSV, MOST_TABLE_COLUMNS, PARQUET
from service.core.errors import NotAcceptable, quote
from service.core.tensors import Value, widened

_FORMULA = r"^([\t\r]|[\s\x{a0}\x{feff}]*[-+=@])"
# These begin like formulas, but a spreadsheet reads them as they are.
_NUMBER_OR_DASH = r"^ *([-+](\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?%?|-) *$"
_NEEDS_QUOTES = r'[",;\t\r\n]'
_ROWS_AT_ONCE = 2**14


def outputs_table(outputs: Mapping[str, Value]) -> pa.Table:
    names, columns = list[str](), list[pa.Array]()
    for output, value in outputs.items():
        for name, cells in _columns(output, value) if value is not None else ():
            if columns and len(cells) != len(columns[0]):
                raise _not_a_table(f"{quote(name)} has {len(cells)} rows and {quote(names[0])} has {len(columns[0])}")
            names.append(name)
            columns.append(cells)
    for name, count in Counter(names).items():
        if count > 1:
            raise _not_a_table(f"two outputs would give the column {quote(name)}")
    return pa.table(columns, names)


def encode_table(table: pa.Table, media_type: str) -> bytes:
    if media_type == CSV:
        return b"".join([csv_header(table), *csv_rows(table)])
    sink = pa.BufferOutputStream()
    with (parquet_writer if media_type == PARQUET else pa.ipc.new_stream)(sink, table.schema) as writer:
        writer.write_table(table)
    encoded: bytes = sink.getvalue().to_pybytes()
    return encoded


def parquet_writer(sink: Any, schema: pa.Schema) -> pq.ParquetWriter:
    # Scores seldom repeat, so a dictionary of them would only cost time.
    return pq.ParquetWriter(
        sink, schema, use_dictionary=[each.name for each in schema if not pa.types.is_floating(each.type)]
    )


def csv_header(table: pa.Table) -> bytes:
    return ",".join(_csv_cells(pa.array(table.column_names, pa.string())).to_pylist()).encode() + b"\n"


def csv_rows(table: pa.Table) -> Iterator[bytes]:
    """pyarrow's own writer would put every text in quotation marks."""
    for batch in table.to_batches(_ROWS_AT_ONCE):
        lines = pc.binary_join_element_wise(*map(_csv_cells, batch.columns), ",")
        # A blank line would not be read back as a row.
        yield "".join((line or '""') + "\n" for line in lines.to_pylist()).encode()


def _csv_cells(cells: pa.Array) -> pa.Array:
    text = pc.fill_null(cells.cast(pa.string()), "")
    if pa.types.is_primitive(cells.type):
        return text
    is_formula = pc.and_not(pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _NUMBER_OR_DASH))
    text = pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text)
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(text, _NEEDS_QUOTES), quoted, text)


def _columns(name: str, value: Value) -> Iterator[tuple[str, pa.Array]]:
    if not isinstance(value, np.ndarray):
        yield from _map_columns(name, value)
        return
    require_text(name, value)
    rows = np.atleast_1d(widened(value))
    _require_width(name, width := math.prod(rows.shape[1:]))
    rows = rows.astype(np.float32) if rows.dtype == np.float16 else rows
    for index, cells in enumerate(rows.reshape(len(rows), width).T):
        yield name if width == 1 else f"{name}.{index}", pa.array(cells, pa.string() if cells.dtype.hasobject else None)


def _map_columns(name: str, maps: Any) -> Iterator[tuple[str, pa.Array]]:
    if not all(type(row) is dict for row in maps):
        raise _not_a_table(f"output {quote(name)} is neither a tensor nor a map for each row")
    keys = list(maps[0]) if len(maps) else []
    _require_width(name, len(keys))
    if any(row.keys() != maps[0].keys() for row in maps):
        raise _not_a_table(f"the maps of output {quote(name)} differ in their keys")
    for key in keys:
        yield f"{name}.{key}", pa.array([row[key] for row in maps], pa.float32())


def _require_width(name: str, width: int) -> None:
    if width > MOST_TABLE_COLUMNS:
        raise _not_a_table(f"output {quote(name)} would have over {MOST_TABLE_COLUMNS} columns")


def _not_a_table(cause: str) -> NotAcceptable:
    return NotAcceptable(
        "not_acceptable", f"the outputs are no table, since {cause}; ask for JSON, or name other `outputs`"
    )
