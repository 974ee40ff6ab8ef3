"""Converts the JSON of several requests to one batch, and its outputs back, at about the cost of one request."""

from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
import orjson

from service.codecs.inputs import checked_feeds, require_rank
from service.codecs.json_numbers import Numbers
from service.codecs.json_values import decode_value
from service.codecs.outputs import encode_json, has_null
from service.core.errors import Invalid
from service.core.tensors import Feeds, Signature, Spec, Value, widened


def stacked_feeds(inputs: list[Any], signature: Signature) -> tuple[Feeds, list[int]]:
    """Returns the batch and each request's row count. Raises unless all send just the required inputs, and stack."""
    required = signature.required
    kinds = set(map(type, inputs))
    if kinds <= {list, Numbers} and len(required) == 1:
        columns = [inputs]
    elif kinds == {dict} and set(map(len, inputs)) == {len(required)}:
        columns = [[each.get(spec.name) for each in inputs] for spec in required]
    else:
        raise _apart()
    sizes: list[int] = []
    stacked: dict[str, Any] = {}
    for spec, column in zip(required, columns, strict=True):
        kinds = set(map(type, column))
        if not kinds <= {list, Numbers} or not all(column) or not spec.shape or not spec.is_tensor:
            raise _apart()
        rows, stacked[spec.name] = (_stacked_lists if kinds == {list} else _stacked_arrays)(column, spec)
        if sizes and rows != sizes:
            raise _apart()
        sizes = rows
    return checked_feeds(stacked, signature, _decode), sizes


def _stacked_lists(column: list[Any], spec: Spec) -> tuple[list[int], Any]:
    if len(spec.shape or ()) == 2 and type(column[0][0]) is not list:
        if (spec.shape or ())[1] == 1:
            return list(map(len, column)), [[cell] for cells in column for cell in cells]
        return [1] * len(column), column
    return list(map(len, column)), list(chain.from_iterable(column))


def _stacked_arrays(column: list[Any], spec: Spec) -> tuple[list[int], Any]:
    arrays = [decode_value(each, spec.dtype, spec.name) for each in column]
    if len(spec.shape or ()) == 2:
        arrays = list(map(np.atleast_2d, arrays))
    if len({array.shape[1:] for array in arrays}) > 1:
        raise _apart()
    return list(map(len, arrays)), np.concatenate(arrays)


def encode_each(
    envelope: dict[str, Any], names: Sequence[str], outputs: Sequence[Value], sizes: list[int]
) -> list[bytes]:
    """Returns one reply for each request, equal to what `encode_json` gives for that request's rows."""
    if max(sizes) == 1 and all(texts := list(map(_row_texts, outputs))):
        keys = b",".join(orjson.dumps(name).replace(b"%", b"%%") + b":%b" for name in names)
        template = orjson.dumps(envelope)[:-1].replace(b"%", b"%%") + b',"outputs":{' + keys + b"}}"
        return [template % row for row in zip(*texts, strict=True)]
    return [
        encode_json(envelope, {name: output[start:stop] for name, output in zip(names, outputs, strict=True)})
        for start, stop in pairwise(accumulate(sizes, initial=0))
    ]


def _row_texts(output: Value) -> list[bytes]:
    """Returns the JSON of each row as a batch of one, or an empty list unless all values are finite numbers."""
    if type(output) is not np.ndarray or output.dtype.hasobject or not output.size:
        return []
    text = orjson.dumps(np.ascontiguousarray(widened(output)), option=orjson.OPT_SERIALIZE_NUMPY)
    if has_null(text):
        return []
    opening, closing = b"[" * (output.ndim - 1), b"]" * (output.ndim - 1)
    return text.replace(closing + b"," + opening, closing + b"]\n[" + opening).split(b"\n")


def _decode(data: Any, spec: Spec) -> Value:
    array = data if type(data) is np.ndarray else decode_value(data, spec.dtype, spec.name)
    require_rank(array, spec)
    return array


def _apart() -> Invalid:
    return Invalid("invalid_shape", "the requests differ in form; convert each alone")
