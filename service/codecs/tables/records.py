"""Tables in JSON: a list of rows, or an object of columns."""

import re
from functools import partial
from typing import Any

from service.codecs.json_numbers import Numbers
from service.codecs.json_values import decode_unnamed
from service.codecs.tables.columns import (
    MISSING_WORDS,
    Header,
    Layout,
    converted,
    empty_cell,
    joined_feeds,
    layout_of,
)
from service.codecs.tables.formats import check_column_count
from service.core.errors import Invalid
from service.core.tensors import NUMPY_DTYPES, Feeds, Signature, Tensor, kind_of

_INTEGER = re.compile(r"[-+]?[0-9]{1,20}")
_DECIMAL = re.compile(r"[-+]?[0-9]{1,30}\.[0-9]{1,30}(?:[eE][-+]?[0-9]{1,2})?")


def feeds_from_records(records: Any, signature: Signature, first_row: int = 1) -> Feeds:
    if type(records) is not list or set(map(type, records)) != {dict}:
        raise Invalid("invalid_request", """'records' is not valid; send one or more objects, as in [{"age": 40}]""")
    names = tuple(records[0])
    layout = _layout(names, signature, first_row)
    used = [at for positions in layout.values() for at in positions]
    # Records may differ in their keys. Each is matched by itself, so that none is read otherwise among others.
    keys_by_names = {names: [names[at] for at in used]}
    rows = []
    for number, record in enumerate(records, first_row):
        if (keys := keys_by_names.get(own := tuple(record))) is None:
            other = _layout(own, signature, number)
            if list(map(len, other.values())) != list(map(len, layout.values())) or other.keys() != layout.keys():
                raise Invalid("invalid_table", f"row {number} has other inputs than the first; give all the same keys")
            keys = keys_by_names[own] = [own[at] for positions in other.values() for at in positions]
        rows.append([record[key] for key in keys])
    index_of = {at: index for index, at in enumerate(used)}

    def column(at: int, dtype: str) -> Tensor:
        index = index_of[at]
        return converted([row[index] for row in rows], partial(_tensor, dtype), names[at], first_row)

    return joined_feeds(layout, signature, column)


def feeds_from_columns(columns: dict[str, Any], signature: Signature) -> Feeds:
    """For `inputs` that have the names in the `columns` setting."""
    check_column_count(len(names := list(columns)))
    layout = layout_of(Header(names), signature)
    lists = {at: _unpacked(columns[names[at]]) for positions in layout.values() for at in positions}
    lists = {at: cells if type(cells) is list else [cells] for at, cells in lists.items()}
    if len(set(map(len, lists.values()))) > 1:
        raise Invalid("invalid_shape", "the columns differ in length; give each one value for each row")
    return joined_feeds(
        layout, signature, lambda at, dtype: converted(lists[at], partial(_tensor, dtype), names[at], 1)
    )


def _unpacked(value: Any) -> Any:
    return value.as_lists() if type(value) is Numbers else value


def _layout(names: tuple[str, ...], signature: Signature, row: int) -> Layout:
    check_column_count(len(names))
    try:
        return layout_of(Header(names), signature)
    except Invalid as error:
        raise error.within(f"row {row}:") from None


def _tensor(dtype: str, cells: list[Any]) -> Tensor:
    kind = kind_of(NUMPY_DTYPES[dtype])
    if kind in "fiu" and not {str, bool, Numbers}.isdisjoint(map(type, cells)):
        cells = list(map(_number, cells))
    if kind != "f" and None in cells:
        raise empty_cell(dtype)
    tensor: Tensor = decode_unnamed(cells, dtype)
    return tensor


def _number(cell: Any) -> Any:
    """Records that were read from a CSV have text in every cell."""
    if type(cell) is not str:
        return int(cell) if type(cell) is bool else _unpacked(cell)
    if _INTEGER.fullmatch(text := cell.strip()):
        return int(text)
    return float(text) if _DECIMAL.fullmatch(text) else None if text.lower() in MISSING_WORDS else cell
