"""npy and npz. Headers are checked against the bytes before anything is allocated; nothing is unpickled."""

import io
import math
import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from lzma import LZMAError

import numpy as np
from numpy.lib import format as npy_format

from service.errors import Invalid, NotAcceptable, TooLarge, Unreadable, quote
from service.tensors import NUMPY_DTYPES, Tensor
from service.wire.json_values import out_of_range, wrong_element
from service.wire.limits import check_declared_shape

NPY = "application/x-npy"
NPZ = "application/x-npz"

_HEADER_ERRORS = (ValueError, TypeError, SyntaxError, IndexError, RecursionError, tokenize.TokenError)
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, LZMAError, EOFError, OSError, RuntimeError, ValueError)


def read_npy(data: bytes, subject: str = "the body") -> Tensor:
    stream = io.BytesIO(data)
    try:
        is_first_format = npy_format.read_magic(stream) == (1, 0)
        read = npy_format.read_array_header_1_0 if is_first_format else npy_format.read_array_header_2_0
        shape, fortran_order, dtype = read(stream)
    except _HEADER_ERRORS:
        raise Unreadable("invalid_npy", f"{subject} is not an npy file; write it with numpy.save") from None
    if dtype.kind not in "biufSU" or not dtype.itemsize:
        found = "pickled objects, which are never loaded" if dtype.hasobject else f"the dtype {quote(dtype)}"
        raise Invalid("invalid_value", f"{subject} holds {found}; save numbers, booleans or text (`array.astype(str)`)")
    check_declared_shape(shape, subject)
    size = len(data) - stream.tell()
    if any(type(n) is not int or n < 0 for n in shape) or math.prod(shape) * dtype.itemsize != size:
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
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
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


def write_npz(arrays: Mapping[str, Tensor]) -> bytes:
    # Not numpy.savez, whose own parameters would clash with an output named `file`.
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(name + ".npy"), "w", force_zip64=True) as file:
                npy_format.write_array(file, _without_objects(array, name), allow_pickle=False)
    return buffer.getvalue()


def convert_array(array: Tensor, dtype: str, name: str) -> Tensor:
    """The array in the model's dtype, under the same rules as JSON: nothing is truncated or wrapped."""
    target = NUMPY_DTYPES[dtype]
    if array.dtype == target or not array.size:
        return array.astype(target, order="C", copy=False)
    kind = array.dtype.kind
    if (kind in "SU") != (target.kind == "O") or (kind == "b" and target.kind != "b"):
        raise wrong_element(array.flat[0].item(), dtype, name)
    if target.kind == "O":
        return _as_strings(array, name)
    with np.errstate(all="ignore"):
        converted = array.astype(target, order="C")
        if target.kind == "b":
            _refuse_any(array, (array != 0) & (array != 1), dtype, name)
        elif target.kind == "f":
            if (overflowed := np.isinf(converted) & ~np.isinf(array)).any():
                raise out_of_range(array[overflowed].flat[0].item(), dtype, name)
        else:
            if kind == "f":
                _refuse_any(array, ~np.isfinite(array) | (array != np.trunc(array)), dtype, name)
            for extreme in (int(array.min()), int(array.max())):
                if not np.iinfo(target).min <= extreme <= np.iinfo(target).max:
                    raise out_of_range(extreme, dtype, name)
    return converted


def _refuse_any(array: Tensor, wrong: Tensor, dtype: str, name: str) -> None:
    if wrong.any():
        raise wrong_element(array[wrong].flat[0].item(), dtype, name)


def _as_strings(array: Tensor, name: str) -> Tensor:
    try:
        if array.dtype.kind == "U":
            # Decoding validates the code points, which numpy takes on trust.
            array.astype(array.dtype.newbyteorder("<")).tobytes().decode("utf-32-le")
            return array.astype(object, order="C")
        return np.array([item.decode() for item in array.flat], dtype=object).reshape(array.shape)
    except UnicodeDecodeError:
        raise Invalid("invalid_value", f"input {quote(name)} is not valid text; send UTF-8") from None


def _without_objects(array: Tensor, name: str) -> Tensor:
    if array.dtype != object:
        return array
    if any(text.endswith("\0") for text in array.flat):
        raise NotAcceptable(
            "not_acceptable", f"output {quote(name)} ends a string with NUL, which npz drops; ask for JSON"
        )
    return array.astype(str)
