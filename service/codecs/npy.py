"""npy and npz. Headers are checked against the bytes before anything is allocated; nothing is unpickled."""

import io
import math
import tokenize
import zipfile
import zlib
from collections.abc import Mapping

import numpy as np
from numpy.lib import format as npy_format

from service.codecs.json_values import narrow_array, out_of_range, wrong_element
from service.codecs.limits import check_declared_shape
from service.codecs.strings import has_bytes
from service.core.errors import Invalid, NotAcceptable, TooLarge, Unreadable, quote
from service.core.tensors import NARROW_DTYPES, NUMPY_DTYPES, Tensor, kind_of, widened

NPY = "application/x-npy"
NPZ = "application/x-npz"

# Version 3 differs from 2 only in the encoding of field names, and records are refused.
_HEADER_READERS = {
    (1, 0): npy_format.read_array_header_1_0,
    (2, 0): npy_format.read_array_header_2_0,
    (3, 0): npy_format.read_array_header_2_0,
}
# The header is Python source, whose parser reports deep nesting as a MemoryError.
_HEADER_ERRORS = (ValueError, TypeError, SyntaxError, LookupError, RecursionError, MemoryError, tokenize.TokenError)
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError, OverflowError)
# npy pads every string to the longest, at four bytes a character.
_MOST_PADDED_CHARACTERS = 2**26
_DIRECTORY_ENTRY = b"PK\x01\x02"
_MOST_ARRAYS = 2**16


def read_npy(data: bytes, subject: str = "the body") -> Tensor:
    stream = io.BytesIO(data)
    try:
        shape, fortran_order, dtype = _HEADER_READERS[npy_format.read_magic(stream)](stream)
        if not all(type(size) is int and 0 <= size < 2**63 for size in shape):
            raise ValueError
    except _HEADER_ERRORS:
        raise Unreadable("invalid_npy", f"{subject} is not an npy file; write it with numpy.save") from None
    if dtype.kind == "V" and dtype.names is None:
        raise Invalid(
            "invalid_value",
            f"{subject} holds raw bytes, as numpy saves bfloat16 and its kin; save `array.astype('float32')`",
        )
    if dtype.kind not in "biufSU" or not dtype.itemsize:
        found = "pickled objects, which are never loaded" if dtype.hasobject else f"the dtype {quote(dtype)}"
        raise Invalid("invalid_value", f"{subject} holds {found}; save numbers, booleans or text (`array.astype(str)`)")
    check_declared_shape(shape, subject)
    size = len(data) - stream.tell()
    if math.prod(shape) * dtype.itemsize != size:
        raise Unreadable(
            "invalid_npy",
            f"{subject} declares {dtype} of shape {quote(list(shape))} but has {size} bytes of data; "
            "send the whole file, unchanged (with curl, use --data-binary)",
        )
    flat = np.frombuffer(data, dtype, offset=stream.tell())
    return flat.reshape(shape, order="F" if fortran_order else "C")


def read_npz(data: bytes, max_bytes: int, subject: str = "the body") -> dict[str, Tensor]:
    arrays: dict[str, Tensor] = {}
    try:
        with _open_npz(data, subject) as archive:
            if sum(member.file_size for member in archive.infolist()) > max_bytes:
                raise TooLarge(
                    "body_too_large",
                    f"{subject} expands to over {max_bytes} bytes; send fewer rows, or raise max_body_mb",
                )
            for member in archive.infolist():
                name = member.filename.removesuffix(".npy")
                if name in arrays:
                    raise Invalid("invalid_request", f"{subject} holds {quote(name)} twice; keep one")
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise zipfile.BadZipFile
                with archive.open(member) as file:
                    # A bounded read, since the stream may expand to more than its entry declares.
                    arrays[name] = read_npy(file.read(member.file_size), f"{quote(name)} in {subject}")
    except _ZIP_ERRORS:
        raise Unreadable("invalid_npz", f"{subject} is not a whole npz file; write it with numpy.savez") from None
    return arrays


def npz_bytes(data: bytes) -> int:
    """Returns the uncompressed size that an npz declares, or 0 if it cannot be read."""
    try:
        with _open_npz(data, "the body") as archive:
            return sum(member.file_size for member in archive.infolist())
    except _ZIP_ERRORS:
        return 0


def _open_npz(data: bytes, subject: str) -> zipfile.ZipFile:
    # zipfile makes an object for each entry of the directory, whatever number the file declares.
    if data.count(_DIRECTORY_ENTRY) > _MOST_ARRAYS:
        raise TooLarge("body_too_large", f"{subject} holds over {_MOST_ARRAYS} arrays; send only the model's inputs")
    return zipfile.ZipFile(io.BytesIO(data))


def write_npz(arrays: Mapping[str, Tensor]) -> bytes:
    # Not numpy.savez, whose own parameters would clash with an output named `file`.
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(name + ".npy"), "w", force_zip64=True) as file:
                npy_format.write_array(file, storable(widened(array), name), allow_pickle=False)
    return buffer.getvalue()


def convert_array(array: Tensor, dtype: str, name: str) -> Tensor:
    """The array in the model's dtype, under the same rules as JSON: nothing is truncated or wrapped."""
    try:
        return convert_unnamed(array, dtype)
    except Invalid as error:
        raise error.within(f"input {quote(name)}") from None


def convert_unnamed(array: Tensor, dtype: str) -> Tensor:
    target = NUMPY_DTYPES[dtype]
    if array.dtype != target:
        array = widened(array)
    kind = array.dtype.kind
    if not array.size:
        return np.empty(array.shape, target)
    if kind == target.kind == "b":
        # numpy takes any byte but 0 as true; onnxruntime would compute with the byte.
        return array.view(np.uint8).astype(target, order="C")
    if array.dtype == target:
        return np.require(array, requirements=["C_CONTIGUOUS", "ALIGNED"])
    if kind in "SU":
        strings = _as_strings(array)
        if target.kind != "O":
            raise wrong_element(strings.flat[0], dtype)
        return strings
    if kind == "b" or target.kind == "O":
        raise wrong_element(array.flat[0].item(), dtype)
    if kind == "f" and kind_of(target) in "iu":
        _refuse_any(array, ~np.isfinite(array) | (array != np.trunc(array)), dtype)
    if dtype in NARROW_DTYPES:
        return narrow_array(array, dtype)
    with np.errstate(all="ignore"):
        converted = array.astype(target, order="C")
        if target.kind == "b":
            _refuse_any(array, (array != 0) & (array != 1), dtype)
        elif target.kind == "f":
            if (overflowed := np.isinf(converted) & ~np.isinf(array)).any():
                raise out_of_range(array[overflowed].flat[0].item(), dtype)
        else:
            for extreme in (int(array.min()), int(array.max())):
                if not np.iinfo(target).min <= extreme <= np.iinfo(target).max:
                    raise out_of_range(extreme, dtype)
    return converted


def _refuse_any(array: Tensor, wrong: Tensor, dtype: str) -> None:
    if wrong.any():
        raise wrong_element(array[wrong].flat[0].item(), dtype)


def _as_strings(array: Tensor) -> Tensor:
    try:
        if array.dtype.kind == "U":
            # Decoding validates the code points, which numpy does not check.
            array.astype(array.dtype.newbyteorder("<")).tobytes().decode("utf-32-le")
            return array.astype(object, order="C")
        return np.array([item.decode() for item in array.flat], dtype=object).reshape(array.shape)
    except UnicodeDecodeError:
        raise Invalid("invalid_value", "is not valid text; send UTF-8") from None


def storable(array: Tensor, name: str) -> Tensor:
    if array.dtype != object:
        return array
    if is_binary := has_bytes(array):
        items = [item if type(item) is bytes else item.encode() for item in array.flat]
        array = np.array(items, object).reshape(array.shape)
    remedy = "ask /v2 for binary data" if is_binary else "ask for JSON"
    if any(item.endswith(b"\0" if is_binary else "\0") for item in array.flat):
        raise NotAcceptable("not_acceptable", f"output {quote(name)} ends a string with NUL, which npz drops; {remedy}")
    if array.size * max(map(len, array.flat), default=0) > _MOST_PADDED_CHARACTERS:
        raise NotAcceptable(
            "not_acceptable", f"output {quote(name)} is too large once npz pads its strings to one length; {remedy}"
        )
    return array.astype(bytes if is_binary else str)
