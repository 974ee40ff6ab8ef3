"""What a Parquet or Arrow body expands to, told from its metadata before anything is decoded."""

import struct
from collections import Counter
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from service.codecs.tables.cells import is_list, is_text
from service.core.errors import TooLarge

_NUMBER_BYTES = 8
# A text becomes a Python object.
_TEXT_BYTES = 64
_BYTES = (pa.binary(), pa.large_binary())
MOST_ARROW_BATCHES = 65_536
# Each batch's dictionaries are checked again. That costs no memory, so only one byte in so many is counted.
_CHECKED_BYTES = 64
# The positions of fields in the flatbuffers of Arrow's Message.fbs.
_MESSAGE_HEADER, _DICTIONARY_DATA, _BATCH_NODES, _BATCH_BUFFERS, _BATCH_COMPRESSION = 2, 1, 1, 2, 3
_DICTIONARY_ID, _DICTIONARY_IS_DELTA = 0, 2


def parquet_bytes(file: pq.ParquetFile, leaves: Collection[int]) -> int:
    """For the columns with these indices in the file's schema. Repeats of a dictionary's text are not counted."""
    size, metadata = 0, file.metadata
    widths = {leaf: file.schema.column(leaf).length for leaf in leaves}
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for leaf in leaves:
            chunk = group.column(leaf)
            values, stored = max(0, chunk.num_values, group.num_rows), max(0, chunk.total_uncompressed_size)
            if chunk.physical_type != "BYTE_ARRAY":
                size += max(stored, values * max(_NUMBER_BYTES, widths[leaf]))
            else:
                # In this encoding each text may repeat all of the one before it.
                size += values * _TEXT_BYTES + stored * (values if "DELTA_BYTE_ARRAY" in chunk.encodings else 1)
    return size


def arrow_bytes(stream: pa.Buffer) -> int:
    """pyarrow does not tell the size of a compressed batch, so this reads it from the message."""
    size, shared, dictionaries = 0, 0, Counter[bytes]()
    for count, message in enumerate(pa.ipc.MessageReader.open_stream(stream)):
        if count > MOST_ARROW_BATCHES:
            raise TooLarge("body_too_large", f"the stream has over {MOST_ARROW_BATCHES} batches; send fewer and larger")
        if message.type not in ("record batch", "dictionary"):
            continue
        metadata, body = message.metadata.to_pybytes(), message.body or b""
        header = batch = _follow(metadata, _field(metadata, _follow(metadata, 0), _MESSAGE_HEADER))
        if message.type == "dictionary":
            batch = _follow(metadata, _field(metadata, batch, _DICTIONARY_DATA))
        stored = len(body)
        if _field(metadata, batch, _BATCH_COMPRESSION):
            # Each compressed buffer begins with its full length.
            starts = (start for start, length in _pairs(metadata, batch, _BATCH_BUFFERS) if length)
            stored += sum(max(0, struct.unpack_from("<q", body, start)[0]) for start in starts)
        own = max(stored, _NUMBER_BYTES * sum(length for length, _ in _pairs(metadata, batch, _BATCH_NODES)))
        if message.type == "dictionary":
            name = _scalar(metadata, header, _DICTIONARY_ID, 8)
            # A delta is joined to a copy of the dictionary so far.
            own += dictionaries[name] if any(_scalar(metadata, header, _DICTIONARY_IS_DELTA, 1)) else 0
            shared, dictionaries[name] = shared + own - dictionaries[name], own
        size += own + shared // _CHECKED_BYTES
    return size


def cell_bytes(cells: pa.Array) -> int:
    """The size of a column as the model's input, where each row has its own copy of a shared text."""
    if isinstance(cells, pa.ExtensionArray):
        return cell_bytes(cells.storage)
    if is_list(cells.type):
        return _NUMBER_BYTES * len(cells) + cell_bytes(cells.values if cells.offset == 0 else cells.flatten())
    is_shared = isinstance(cells, pa.DictionaryArray)
    if (lengths := _lengths(cells.dictionary if is_shared else cells)) is None:
        width = cells.dictionary.nbytes // max(1, len(cells.dictionary)) if is_shared else 0
        return max(_NUMBER_BYTES, width) * len(cells)
    return _TEXT_BYTES * len(cells) + int(pc.sum(lengths.take(cells.indices) if is_shared else lengths).as_py() or 0)


def _lengths(cells: pa.Array) -> pa.Array | None:
    if isinstance(cells, pa.ExtensionArray):
        return _lengths(cells.storage)
    if cells.type in (pa.string_view(), pa.binary_view()):
        # A view is four 32-bit numbers, of which the first is the text's length.
        views = np.frombuffer(cells.buffers()[1] or b"", np.uint32, 4 * (cells.offset + len(cells)))
        return pa.array(views[4 * cells.offset :: 4], mask=cells.is_null().to_numpy(zero_copy_only=False))
    return pc.binary_length(cells) if is_text(cells.type) or cells.type in _BYTES else None


def _field(flatbuffer: bytes, table: int, index: int) -> int:
    """The position of a table's field, or 0 if it is absent."""
    vtable = table - struct.unpack_from("<i", flatbuffer, table)[0]
    if (entry := 4 + 2 * index) >= struct.unpack_from("<H", flatbuffer, vtable)[0]:
        return 0
    offset: int = struct.unpack_from("<H", flatbuffer, vtable + entry)[0]
    return offset and table + offset


def _scalar(flatbuffer: bytes, table: int, index: int, width: int) -> bytes:
    return flatbuffer[field : field + width] if (field := _field(flatbuffer, table, index)) else bytes(width)


def _follow(flatbuffer: bytes, position: int) -> int:
    return position + int(struct.unpack_from("<I", flatbuffer, position)[0])


def _pairs(flatbuffer: bytes, table: int, index: int) -> list[tuple[int, int]]:
    """A field that is a vector of structs of two 64-bit numbers."""
    if not (field := _field(flatbuffer, table, index)):
        return []
    vector = _follow(flatbuffer, field)
    (count,) = struct.unpack_from("<I", flatbuffer, vector)
    return list(struct.iter_unpack("<QQ", flatbuffer[vector + 4 : vector + 4 + 16 * count]))
