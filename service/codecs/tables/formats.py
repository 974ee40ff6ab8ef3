"""The media types of tables, and their limits."""

from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

from service.core.errors import Invalid, TooLarge, without_extra

CSV = "text/csv"
PARQUET = "application/vnd.apache.parquet"
ARROW = "application/vnd.apache.arrow.stream"
TABLE_TYPES = (CSV, PARQUET, ARROW)
# A request may also have these. The readers tell the variants apart by their content.
TABLE_BODY_TYPES = {
    **{media_type: media_type for media_type in TABLE_TYPES},
    "text/tab-separated-values": CSV,
    "application/vnd.apache.arrow.file": ARROW,
}

MOST_TABLE_COLUMNS = 16_384
# A table may expand to this many times the limit on bodies.
MOST_TABLE_GROWTH = 4


class TableBody(NamedTuple):
    """A table that is still encoded, since the model decides which columns are read, and as what."""

    content: bytes
    media_type: str
    # The limit on its decoded size.
    most_bytes: int


@cache
def require_pyarrow() -> None:
    if find_spec("pyarrow") is None:
        raise Invalid("missing_extra", without_extra("tables need pyarrow", "tables"))


def table_body(body: bytes, media_type: str, max_bytes: int) -> TableBody:
    """`max_bytes` is the limit on bodies."""
    require_pyarrow()
    return TableBody(body, TABLE_BODY_TYPES[media_type], MOST_TABLE_GROWTH * max_bytes)


def check_column_count(count: int) -> None:
    if count > MOST_TABLE_COLUMNS:
        raise TooLarge("shape_too_large", f"the table has over {MOST_TABLE_COLUMNS} columns; leave out some")
