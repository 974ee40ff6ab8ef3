"""Writes a table's file in blocks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from service.cli.inputs import JSON_LINES
from service.cli.terminal import CliError
from service.codecs.tables.formats import CSV, PARQUET
from service.codecs.tables.writing import csv_header, csv_rows


@contextmanager
def table_writer(path: Path, media_type: str, is_stream: bool) -> Iterator[Callable[[pa.Table], None]]:
    """Gives a function that appends rows. The first rows decide the columns. `is_stream` is for Arrow."""
    with ExitStack() as stack:
        file = stack.enter_context(path.open("wb"))
        writer: Any = None

        def write(table: pa.Table) -> None:
            nonlocal writer
            if media_type == CSV:
                file.writelines([b"" if file.tell() else csv_header(table), *csv_rows(table)])
            elif media_type == JSON_LINES:
                file.writelines(orjson.dumps(row, str, orjson.OPT_APPEND_NEWLINE) for row in table.to_pylist())
            else:
                begin = (
                    pq.ParquetWriter if media_type == PARQUET else pa.ipc.new_stream if is_stream else pa.ipc.new_file
                )
                writer = writer or stack.enter_context(begin(file, table.schema))
                writer.write_table(table)

        try:
            yield write
        except (pa.ArrowException, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise CliError(
                f"the table cannot be written ({reason}); choose another format, or keep other columns"
            ) from None
