"""Reads a CSV as people save it, block by block, with every cell as text."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from service.codecs.tables.columns import Header, folded, header_words, layout_of
from service.codecs.tables.formats import check_column_count
from service.codecs.tables.numerals import Numerals
from service.core.errors import Invalid, TooLarge, Unreadable, quote
from service.core.tensors import NUMPY_DTYPES, Signature, kind_of

LONGEST_CSV_ROW_BYTES = 2**20
MOST_TITLE_LINES = 50
_DELIMITERS = ",;\t|"


class CsvReader:
    """Iterating gives tables of text, at least one, in which an empty cell is null."""

    def __init__(self, file: BinaryIO, signature: Signature) -> None:
        self._file = file
        start = file.read(LONGEST_CSV_ROW_BYTES).removeprefix(b"\xef\xbb\xbf")
        start += file.readline(LONGEST_CSV_ROW_BYTES)
        lines = start.splitlines(keepends=True)[: MOST_TITLE_LINES + 1]
        text = [_decoded(line, number) for number, line in enumerate(lines, 1)]
        self._delimiter, names, self._lines = _find_header(text, header_words(signature))
        self._unread = start[sum(map(len, lines[: self._lines])) :]
        self._rows = 0
        # Rows of empty cells that were taken for blank lines.
        self.skipped_rows = 0
        # A space after each comma of the header is part of the layout, and so not of the cells below it.
        self._is_padded = text[self._lines - 1].count(self._delimiter + " ") >= max(1, len(names) - 1)
        self.header = Header([name.strip() for name in names])
        self.layout = layout_of(self.header, signature)
        self.numerals = Numerals("," if self._delimiter == ";" else ".")
        kinds = [kind_of(NUMPY_DTYPES[spec.dtype]) for spec, positions in self.layout.items() for _ in positions]
        # Where a row can consist of missing values alone, dropping it would shift the answers.
        self._keeps_empty_rows = len(names) == 1 or kinds == ["f"] * len(names)
        if len(names) == 1 and kinds != ["O"]:
            # A comma in a lone column of numbers is part of a number.
            self._delimiter = ";"
        cell = rb'(?:"(?:[^"]++|"")*+" *+|[^"%b\r\n][^%b\r\n]*+|)' % ((self._delimiter.encode(),) * 2)
        self._whole_rows = re.compile(rb"(?:%b(?:[%b]%b)*+[\r\n])*+" % (cell, self._delimiter.encode(), cell))

    def __iter__(self) -> Iterator[pa.Table]:
        is_last = False
        while not is_last:
            more = self._file.read(LONGEST_CSV_ROW_BYTES)
            text = self._unread + (b"\n" if (is_last := not more) else more)
            end = self._end_of_rows(text)
            block, self._unread = text[:end], text[end:]
            _decoded(block, self._lines + 1)
            table = self._parse(block)
            self._rows, self._lines = self._rows + len(table), self._lines + block.count(b"\n")
            if self._unread and (is_last or len(self._unread) > LONGEST_CSV_ROW_BYTES):
                raise self._unended()
            yield table

    def _end_of_rows(self, text: bytes) -> int:
        if b'"' not in text:
            return max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        # pyarrow would take all the rows after a stray quotation mark for one cell.
        rows = self._whole_rows.match(text)
        return rows.end() if rows else 0

    def _unended(self) -> Unreadable | TooLarge:
        where = f"row {self._rows + 1} (line {self._lines + 1})"
        if b'"' not in self._unread:
            return TooLarge("body_too_large", f"{where} is longer than {LONGEST_CSV_ROW_BYTES} bytes; use Parquet")
        return Unreadable(
            "invalid_table",
            f"{where} has a quotation mark that does not close at the end of its cell, within "
            f"{LONGEST_CSV_ROW_BYTES} bytes; put the whole cell in quotation marks, and double those inside it",
        )

    def _parse(self, block: bytes) -> pa.Table:
        names, misfits = [str(at) for at in range(len(self.header.names))], []

        def on_misfit(row: pyarrow.csv.InvalidRow) -> str:
            misfits.append(row if row.text.strip(self._delimiter + " \t") else None)
            return "error" if misfits[-1] else "skip"

        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(block + b"\n"),
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(block) + 16),
                pyarrow.csv.ParseOptions(
                    delimiter=self._delimiter, newlines_in_values=True, invalid_row_handler=on_misfit
                ),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False,
                    column_types=dict.fromkeys(names, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            )
        except pa.ArrowInvalid:
            if not misfits or (row := misfits[-1]) is None:
                raise
            raise Unreadable(
                "invalid_table",
                f"row {self._rows + row.number - len(misfits) + 1}, {quote(row.text)}, has {row.actual_columns} cells "
                f"where the header has {len(names)}; remove the row, or put quotation marks around each cell that "
                f"holds {quote(self._delimiter)}",
            ) from None
        if self._is_padded:
            table = pa.table(list(map(self._trimmed, table.columns)), names)
        if not self._keeps_empty_rows:
            count, table = len(table), _without_empty_rows(table)
            self.skipped_rows += count - len(table)
        return table.rename_columns(self.header.names)

    def _trimmed(self, cells: pa.ChunkedArray) -> pa.ChunkedArray:
        if (at := pc.index(pc.match_substring_regex(cells, '^ +"'), True).as_py()) >= 0:
            text = f"row {self._rows + at + 1} has a space before a quotation mark, which makes that part of the cell"
            raise Invalid("invalid_table", f"{text}; remove the spaces after each {quote(self._delimiter)}")
        cells = pc.utf8_trim(cells, " ")
        return pc.if_else(pc.equal(cells, ""), None, cells)


def _decoded(text: bytes, first_line: int) -> str:
    try:
        return text.decode()
    except UnicodeDecodeError as error:
        line = first_line + text.count(b"\n", 0, error.start)
        raise Unreadable("invalid_table", f'line {line} is not UTF-8 text; save the file as "CSV UTF-8"') from None


def _find_header(lines: list[str], words: set[str]) -> tuple[str, list[str], int]:
    """Returns the delimiter, cells and last line of the first row that has the most of the model's names."""
    candidates = []
    for delimiter in _DELIMITERS:
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        # A cell is too long for this module, so its row is no header.
        with suppress(csv.Error):
            for row in rows:
                check_column_count(len(row))
                if any(map(str.strip, row)):
                    known = len(words.intersection(map(folded, row)))
                    # With no known name, the widest row makes the best error message.
                    rank = (known, -rows.line_num, len(row)) if known else (0, len(row), -rows.line_num)
                    candidates.append((rank, (delimiter, row, rows.line_num)))
    if not candidates:
        raise Unreadable("invalid_table", "the CSV has no header; begin it with a row of the columns' names")
    return max(candidates, key=lambda each: each[0])[1]


def _without_empty_rows(table: pa.Table) -> pa.Table:
    """Spreadsheets save a blank line as a row of delimiters."""
    if not all(cells.null_count for cells in table.columns):
        return table
    return table.filter(reduce(pc.or_, map(pc.is_valid, table.columns)))
