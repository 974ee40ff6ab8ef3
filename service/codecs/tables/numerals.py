"""Reads the numbers in columns of text, with a decimal point or a decimal comma."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from service.codecs.json_values import wrong_element
from service.codecs.tables.columns import MISSING_WORDS
from service.core.errors import Invalid, quote
from service.core.tensors import NUMPY_DTYPES, kind_of

_MARKS = (".", ",")
_FIRST_GROUP = r"^\s*[-+\x{2212}]?[1-9]\d{0,2}"
_SPACES = r"[ '\x{2019}\x{a0}\x{202f}]"
# Each separator of thousands, and the numbers in which it can be nothing else.
_GROUPED = {
    r"\.": rf"{_FIRST_GROUP}((\.\d{{3}}){{2,}}|(\.\d{{3}})+,\d+)$",
    ",": rf"{_FIRST_GROUP}((,\d{{3}}){{2,}}|(,\d{{3}})+\.\d+)$",
    _SPACES: rf"{_FIRST_GROUP}({_SPACES}\d{{3}})+([.,]\d+)?$",
}
_TYPES = {"f": pa.float64(), "i": pa.int64(), "u": pa.uint64(), "b": pa.int64()}


class Numerals:
    """One table's way of writing numbers. 1.234 and 1,234 may mean thousands, so the other cells must decide."""

    def __init__(self, usual_mark: str = ".") -> None:
        self._usual = usual_mark
        # The marks that some cell has shown to be decimal.
        self._proven: set[str] = set()
        # Whether a number such as 1.234 has been read by the usual mark alone.
        self._has_assumed = False

    def observe(self, columns: Sequence[pa.Array]) -> None:
        """Call it with each block's columns of numbers, before they are parsed."""
        for cells in columns:
            for mark in set(_MARKS) - self._proven:
                if _has(cells, mark):
                    is_decimal = pc.match_substring_regex(cells, rf"^[^{mark}]*[{mark}]\d+([eE][-+]?\d+)?\s*$")
                    if pc.any(pc.and_not(is_decimal, _is_ambiguous(cells, mark))).as_py():
                        self._proven.add(mark)
            # 1,234,567 shows that the comma marks thousands, and so that the point is for decimals.
            for mark, other in (_MARKS, _MARKS[::-1]):
                if other not in self._proven and _has(cells, mark) and _has_groups(cells, mark):
                    self._proven.add(other)
        usual = self._usual
        if self._has_assumed and self._proven - {usual}:
            raise Invalid(
                "invalid_value",
                f"earlier rows hold numbers such as 1{usual}234, which are ambiguous, since later rows have another "
                "decimal mark; save the file with commas between the cells and no separator of thousands",
            )
        if not (self._proven or self._has_assumed):
            marked = (cells for cells in columns if _has(cells, usual))
            self._has_assumed = any(pc.any(_is_ambiguous(cells, usual)).as_py() for cells in marked)

    def parse(self, dtype: str, cells: pa.Array) -> pa.Array:
        """Returns 64-bit numbers, with a null for each missing one. An error quotes the first cell."""
        (decimal, *others), wide = self._proven or {self._usual}, _TYPES[kind_of(NUMPY_DTYPES[dtype])]
        for mark in _MARKS:
            if (others or mark != decimal) and _has(cells, mark) and pc.any(_is_ambiguous(cells, mark)).as_py():
                raise Invalid(
                    "invalid_value",
                    f"holds {quote(cells[0].as_py())}, which is ambiguous, since {quote(mark)} may mark decimals or "
                    "thousands in this file; save it with commas between the cells and no separator of thousands",
                )
        for tidy in (_with_points, lambda cells: _tidied(cells, wide != pa.float64())):
            try:
                return tidy(cells).cast(wide)
            except pa.ArrowInvalid:
                pass
        raise wrong_element(cells[0].as_py(), dtype)


def _has(cells: pa.Array, mark: str) -> bool:
    """A quick search of the column's whole buffer, which may also hold cells outside a slice."""
    text = cells.buffers()[2]
    return text is not None and mark.encode() in text.to_pybytes()


def _has_groups(cells: pa.Array, mark: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, rf"{_FIRST_GROUP}([{mark}]\d{{3}}){{2,}}\s*$")).as_py())


def _is_ambiguous(cells: pa.Array, mark: str) -> pa.Array:
    return pc.match_substring_regex(cells, rf"{_FIRST_GROUP}[{mark}]\d{{3}}\s*$")


def _with_points(cells: pa.Array) -> pa.Array:
    return pc.replace_substring(cells, ",", ".") if _has(cells, ",") else cells


def _tidied(cells: pa.Array, are_whole: bool) -> pa.Array:
    cells = pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(cells)), "\u2212", "-")
    cells = pc.if_else(pc.is_in(cells, pa.array(MISSING_WORDS)), None, cells)
    for word, number in (("true", "1"), ("false", "0")):
        cells = pc.if_else(pc.equal(cells, word), number, cells)
    for separator, pattern in _GROUPED.items():
        if pc.any(is_grouped := pc.match_substring_regex(cells, pattern)).as_py():
            cells = pc.if_else(is_grouped, pc.replace_substring_regex(cells, separator, ""), cells)
    cells = _with_points(cells)
    # pandas writes 40.0 in a column of integers that once had a gap.
    return pc.replace_substring_regex(cells, r"^(?:\+|(-))?(\d+)(?:\.0*)?$", r"\1\2") if are_whole else cells
