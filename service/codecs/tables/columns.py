"""Matches a table's columns to a model's inputs by name, and joins them into feeds."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from service.codecs.inputs import checked_feeds, require_rank, unsupported
from service.core.columns import columns_of
from service.core.errors import Invalid, listing, nearest, quote
from service.core.tensors import Feeds, Signature, Spec, Tensor

# For each input, the positions in the header of the columns that feed it.
Layout: TypeAlias = Mapping[Spec, Sequence[int]]

# As pandas reads them. They are missing values only where the model wants a number.
MISSING_WORDS = ("", "na", "n/a", "#n/a", "#na", "<na>", "null", "none")
_NOT_A_WORD = re.compile(r"[^\w+]")


def folded(name: str) -> str:
    """Names match in any letter case, and as skl2onnx rewrites them: `2nd spend` becomes `_2nd_spend`."""
    word = _NOT_A_WORD.sub("_", unicodedata.normalize("NFC", name.strip()).casefold())
    return "_" + word if word[:1].isdigit() else word


class Header:
    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._positions = defaultdict[str, list[int]](list)
        for position, name in enumerate(names):
            self._positions[folded(name)].append(position)

    def __contains__(self, name: str) -> bool:
        return folded(name) in self._positions

    def find(self, wanted: Sequence[str]) -> list[int]:
        """The position of each name. Raises if one is missing, or if two columns could be meant."""
        exact, found = set(wanted), []
        for name in wanted:
            # A column that has another wanted name exactly belongs to that one.
            alike = self._positions.get(folded(name), ())
            found.append([at for at in alike if self.names[at] == name or self.names[at] not in exact])
            if len(found[-1]) > 1:
                raise _ambiguous(f"the columns {listing(self.names[at] for at in found[-1])} all match {quote(name)}")
        taken = [each[0] for each in found if each]
        if missing := [name for name, each in zip(wanted, found, strict=True) if not each]:
            raise self._missing(missing, set(taken))
        if len(set(taken)) < len(exact):
            shared = next(self.names[at] for at in taken if taken.count(at) > 1)
            raise _ambiguous(f"the column {quote(shared)} matches several of the model's names")
        return taken

    def _missing(self, missing: list[str], taken: set[int]) -> Invalid:
        match = nearest(missing[0], (name[:200] for at, name in enumerate(self.names) if at not in taken))
        hint = f"the nearest to {quote(missing[0])} is {quote(match)}" if match else f"it has {listing(self.names)}"
        return Invalid("missing_input", f"the table has no column {listing(missing)} ({hint}); add or rename it")


def layout_of(header: Header, signature: Signature) -> Layout:
    exact = set(header.names)
    specs = [spec for spec in signature.inputs if spec.required or spec.name in exact]
    if not specs:
        raise Invalid("unknown_input", "the model has no inputs that a table could feed; send the JSON body {}")
    names = [_names_for(spec, header, signature) for spec in specs]
    positions = iter(header.find([name for each in names for name in each]))
    return {spec: [next(positions) for _ in each] for spec, each in zip(specs, names, strict=True)}


def header_words(signature: Signature) -> set[str]:
    """The folded names by which the header is told from a title above it."""
    own = (name for spec in signature.inputs for name in (spec.name, f"{spec.name}.0", f"{spec.name}.1"))
    return set(map(folded, columns_of(signature) or own))


def _names_for(spec: Spec, header: Header, signature: Signature) -> Sequence[str]:
    if not (spec.is_tensor and spec.is_supported):
        raise unsupported(spec, "input") if spec.is_tensor else _not_a_column(spec)
    if spec.required and (columns := columns_of(signature)):
        # One column of lists may stand for the whole matrix.
        is_whole = spec.name in header and not any(name in header for name in columns)
        return [spec.name] if is_whole else columns
    if spec.name in header or spec.shape is None or len(spec.shape) != 2 or (width := spec.shape[1]) == 1:
        return [spec.name]
    if type(width) is int and f"{spec.name}.0" in header:
        return [f"{spec.name}.{index}" for index in range(width)]
    if len(signature.required) > 1:
        return [spec.name]
    raise Invalid(
        "missing_input",
        f"the model takes one matrix, {quote(spec.name)}, and does not say which column goes where; "
        "give its setting `columns` their names, in the order that it was trained on",
    )


def joined_feeds(layout: Layout, signature: Signature, column: Callable[[int, str], Tensor]) -> Feeds:
    """`column` converts the column at a position to a dtype, with one entry for each row."""
    arrays = {}
    for spec, positions in layout.items():
        parts = [column(position, spec.dtype) for position in positions]
        if len(parts) > 1 and any(part.ndim > 1 for part in parts):
            raise Invalid("invalid_shape", f"a column of {quote(spec.name)} holds lists; give each cell one value")
        array = np.ascontiguousarray(np.stack(parts).T) if len(parts) > 1 else parts[0]
        rank = len(spec.shape) if spec.shape is not None else 2 if columns_of(signature) else 1
        if array.ndim == 1 and rank > 1:
            # No cell says how long the lists of a table without rows are.
            sizes = [size if type(size) is int and not len(array) else 1 for size in (spec.shape or (1, 1))[1:]]
            array = array.reshape(len(array), *sizes)
        # Otherwise the rows might be taken for the values of a single row.
        require_rank(array, spec)
        arrays[spec.name] = array
    return checked_feeds(arrays, signature, lambda array, _: array)


def converted(cells: Any, convert: Callable[[Any], Tensor], column: str, first_row: int) -> Tensor:
    """Returns `convert(cells)`. If that fails, the error names the first row that fails, found by halving."""
    failure: Invalid | None = None

    def fails(first: int, last: int) -> bool:
        nonlocal failure
        try:
            convert(cells[first : last + 1])
        except Invalid as error:
            failure = error
            return True
        return False

    try:
        return convert(cells)
    except Invalid as error:
        failure = error
    low, high = 0, len(cells) - 1
    # The halves share a row, since two neighbours may fail only together, as lists of two lengths do.
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if fails(low, middle) else (middle, high)
    if not (is_first := fails(low, low)) and not fails(high, high):
        fails(low, high)
    raise failure.within(f"row {first_row + (low if is_first else high)}, column {quote(column)}")


def empty_cell(dtype: str) -> Invalid:
    return Invalid("invalid_value", f"is empty, and only a float may be, not the model's {dtype}; give it a value")


def _ambiguous(cause: str) -> Invalid:
    return Invalid("invalid_table", f"{cause}, since letter case and punctuation are ignored; rename or remove one")


def _not_a_column(spec: Spec) -> Invalid:
    return Invalid(
        "unsupported_dtype", f"input {quote(spec.name)} is a {spec.dtype}, not a column; send it in `inputs`"
    )
