"""Writes a table's file in blocks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa

from service.cli.inputs import JSON_LINES
from service.cli.terminal import CliError
from service.codecs.tables.formats import CSV, PARQUET
from service.codecs.tables.writing import csv_header, csv_rows, parquet_writer

_GROUP_BYTES = 2**22


@contextmanager
def table_writer(path: Path, media_type: str, is_stream: bool) -> Iterator[Callable[[pa.Table], None]]:
    """Gives a function that appends rows. The first rows decide the columns. `is_stream` is for Arrow."""
    try:
        with ExitStack() as stack:
            file = stack.enter_context(path.open("wb"))
            writer: Any = None
            waiting: list[pa.Table] = []

            def flush() -> None:
                nonlocal writer
                table = pa.concat_tables(waiting)
                waiting.clear()
                if media_type == CSV:
                    file.write(b"" if file.tell() else csv_header(table))
                    file.writelines(csv_rows(table))
                elif media_type == JSON_LINES:
                    rows = (row for batch in table.to_batches() for row in batch.to_pylist())
                    file.writelines(orjson.dumps(row, str, orjson.OPT_APPEND_NEWLINE) for row in rows)
                else:
                    begin = pa.ipc.new_stream if is_stream else pa.ipc.new_file
                    writer = writer or stack.enter_context(
                        (parquet_writer if media_type == PARQUET else begin)(file, table.schema)
                    )
                    writer.write_table(table)

            def write(table: pa.Table) -> None:
                waiting.append(table)
                # Each write is a row group in Parquet, whose index stays in memory until the end.
                if media_type != PARQUET or len(waiting) * table.get_total_buffer_size() > _GROUP_BYTES:
                    flush()

            yield write
            if waiting:
                flush()
    except (pa.ArrowException, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise CliError(
            f"the table cannot be written ({reason}); choose another format, or keep other columns"
        ) from None
