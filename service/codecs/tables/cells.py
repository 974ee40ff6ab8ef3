"""Converts Arrow's columns to the model's types."""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from service.codecs.limits import MAX_RANK
from service.codecs.npy import convert_unnamed
from service.codecs.tables.columns import Layout, converted, empty_cell, joined_feeds
from service.codecs.tables.numerals import Numerals
from service.core.errors import Invalid
from service.core.tensors import NUMPY_DTYPES, Feeds, Signature, Tensor, kind_of

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_TEXT = (pa.string(), pa.large_string(), pa.string_view())


def feeds_from_table(
    table: pa.Table, layout: Layout, signature: Signature, numerals: Numerals, first_row: int = 1
) -> Feeds:
    names = table.column_names
    arrays = {at: joined(table.column(at)) for positions in layout.values() for at in positions}
    numeric = (arrays[at] for spec, positions in layout.items() if spec.dtype != "string" for at in positions)
    numerals.observe([cells for cells in numeric if cells.type in _TEXT])
    return joined_feeds(
        layout,
        signature,
        lambda at, dtype: converted(arrays[at], partial(_tensor, dtype, numerals), names[at], first_row),
    )


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, _LISTS)


def is_text(kind: pa.DataType) -> bool:
    return kind in _TEXT


def joined(column: pa.ChunkedArray) -> pa.Array:
    # The dictionaries of several chunks may be too many for the type of their indices.
    is_shared = pa.types.is_dictionary(column.type) and column.num_chunks > 1
    return pa.concat_arrays(list(map(plain, column.chunks))) if is_shared else plain(column.combine_chunks())


def plain(cells: pa.Array) -> pa.Array:
    """Undoes the encodings that Arrow's functions do not all take."""
    if isinstance(cells, pa.ExtensionArray):
        cells = cells.storage
    if isinstance(cells, pa.DictionaryArray) and not cells.type.value_type.num_fields:
        return plain(cells.dictionary).take(cells.indices)
    return cells.cast(pa.large_string()) if cells.type == pa.string_view() else cells


def _tensor(dtype: str, numerals: Numerals, cells: pa.Array) -> Tensor:
    shape = [len(cells)]
    while is_list(cells.type) and len(shape) < MAX_RANK:
        if cells.null_count:
            raise Invalid("invalid_value", "is empty, where the other rows have a list; give it one")
        lengths = pc.min_max(pc.list_value_length(cells)).as_py()
        if lengths["min"] != lengths["max"]:
            raise Invalid("invalid_shape", "is ragged; give all lists at one depth the same length")
        shape.append(lengths["max"] or 0)
        cells = plain(cells.flatten())
    flat = _texts(cells) if dtype == "string" else _numbers(dtype, numerals, cells)
    return flat.reshape(shape if shape[0] else 0)


def _texts(cells: pa.Array) -> Tensor:
    if cells.null_count:
        raise empty_cell("string")
    if not is_text(cells.type) and len(cells):
        # As a number, 01234 has already lost its zero.
        raise _wrong_type(cells, "string", "text")
    return np.asarray(cells.to_numpy(zero_copy_only=False), object)


def _numbers(dtype: str, numerals: Numerals, cells: pa.Array) -> Tensor:
    kind = cells.type
    if is_text(kind):
        cells = numerals.parse(dtype, cells)
    elif pa.types.is_decimal(kind):
        cells = Numerals().parse(dtype, cells.cast(pa.string()))
    elif pa.types.is_boolean(kind) or pa.types.is_null(kind):
        cells = cells.cast(pa.int8())
    elif not (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
        raise _wrong_type(cells, dtype, "numbers")
    if cells.null_count and kind_of(NUMPY_DTYPES[dtype]) != "f":
        raise empty_cell(dtype)
    return convert_unnamed(cells.to_numpy(zero_copy_only=False), dtype)


def _wrong_type(cells: pa.Array, dtype: str, wanted: str) -> Invalid:
    found = str(cells.type)[:80]
    return Invalid("invalid_value", f"has the type {found}, and the model takes {dtype}; store the column as {wanted}")
