"""A request's inputs, checked against the model's signature."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from service.codecs.json_values import decode_value, is_shaped_data
from service.codecs.npy import convert_array
from service.codecs.strings import string_of
from service.core.errors import Invalid, listing, quote, suggest
from service.core.tensors import Feeds, Shape, Signature, Spec, Tensor, Value

# What numpy.savez calls an array that was given no name.
UNNAMED_ARRAY = "arr_0"


def feeds_from_json(inputs: Any, signature: Signature) -> Feeds:
    is_bare = type(inputs) is not dict or (
        not inputs.keys() <= signature.input_by_name.keys() and is_shaped_data(inputs)
    )
    return checked_feeds({_only_input(signature): inputs} if is_bare else inputs, signature, _from_json)


def feeds_from_arrays(arrays: Tensor | dict[str, Tensor], signature: Signature) -> Feeds:
    if not isinstance(arrays, dict):
        arrays = {_only_input(signature): arrays}
    elif arrays.keys() == {UNNAMED_ARRAY} and UNNAMED_ARRAY not in signature.input_by_name:
        arrays = {_only_input(signature): arrays[UNNAMED_ARRAY]}
    return checked_feeds(arrays, signature, _from_array)


def unsupported(spec: Spec, role: str) -> Invalid:
    return Invalid(
        "unsupported_dtype",
        f"{role} {quote(spec.name)} is {spec.dtype}, which cannot be sent or received; "
        "change the model so that it is a dense tensor of real numbers",
    )


def _only_input(signature: Signature) -> str:
    candidates = signature.required or signature.inputs
    if not candidates:
        raise Invalid("unknown_input", "the model has no inputs; send the JSON body {}")
    if len(candidates) != 1:
        raise Invalid(
            "missing_input",
            f"the model has {len(candidates)} inputs, so they must be sent by name, as a JSON object or "
            f"an npz with the keys: {listing(spec.name for spec in candidates)}",
        )
    return candidates[0].name


def _from_json(data: Any, spec: Spec) -> Value:
    return decode_value(data, spec.dtype, spec.name)


def _from_array(array: Tensor, spec: Spec) -> Value:
    if not spec.is_tensor:
        raise Invalid("invalid_value", f"input {quote(spec.name)} is a {spec.dtype}; send it as JSON")
    if spec.takes_bytes and array.dtype.kind == "S":
        return np.array([string_of(item, spec) for item in array.flat], object).reshape(array.shape)
    return convert_array(array, spec.dtype, spec.name)


def checked_feeds(given: dict[str, Any], signature: Signature, decode: Callable[[Any, Spec], Value]) -> Feeds:
    feeds: Feeds = {}
    for name, data in given.items():
        spec = signature.input_by_name.get(name)
        if spec is None:
            raise Invalid(
                "unknown_input", f"the model has no input {quote(name)}; {suggest(name, signature.input_by_name)}"
            )
        if data is None and not spec.required:
            continue
        if not spec.is_supported:
            raise unsupported(spec, "input")
        feeds[name] = _fit(decode(data, spec), spec, signature)
    for spec in signature.required:
        if spec.name not in feeds:
            missing = [spec.name for spec in signature.required if spec.name not in feeds]
            raise Invalid("missing_input", f"the request lacks required inputs; add {listing(missing)}")
    if signature.fixed_at_one_row:
        _require_equal_rows(feeds, signature)
    return feeds


def _fit(value: Value, spec: Spec, signature: Signature) -> Value:
    declared = spec.shape
    # Sequences are not checked: exporters declare one shape for items that differ, and onnxruntime allows it.
    if declared is None or not spec.is_tensor:
        return value
    if signature.fixed_at_one_row and spec.required:
        declared = (None, *declared[1:])
    if _matches(value.shape, declared):
        return value
    if value.ndim + 1 == len(declared):
        row = np.expand_dims(value, signature.row_axis(spec))
        if _matches(row.shape, declared):
            return row
    if value.ndim == 1 and declared[1:] == (1,) and _matches((len(value), 1), declared):
        return value[:, None]
    # JSON writes every batch of zero rows as `[]`, so the other sizes come from the declared shape.
    if value.shape == (0,) and all(type(size) is int for size in declared[1:]):
        empty = (0, *declared[1:])
        if _matches(empty, declared):
            return value.reshape(empty)
    raise _wrong_shape(value, spec)


def require_rank(array: Tensor, spec: Spec) -> None:
    if spec.shape is not None and array.ndim != len(spec.shape):
        raise _wrong_shape(array, spec)


def _wrong_shape(value: Tensor, spec: Spec) -> Invalid:
    wanted = ", ".join("?" if size is None else str(size) for size in spec.shape or ())
    return Invalid(
        "invalid_shape",
        f"input {quote(spec.name)} has the shape {list(value.shape)}; "
        + (f"send the shape [{wanted}]" if spec.shape else "send a scalar, with the shape []"),
    )


@lru_cache(maxsize=1024)
def _matches(shape: Shape, declared: Shape) -> bool:
    return len(shape) == len(declared) and all(
        size == wanted or type(wanted) is not int for size, wanted in zip(shape, declared, strict=True)
    )


def _require_equal_rows(feeds: Feeds, signature: Signature) -> None:
    rows = {len(feeds[spec.name]) for spec in signature.required}
    if len(rows) > 1 or 0 in rows:
        inputs = {len(feeds[spec.name]): spec.name for spec in signature.required}
        found = " but ".join(f"{count} in {quote(inputs[count])}" for count in sorted(rows)[:2])
        raise Invalid(
            "invalid_shape",
            f"the model answers one row at a time, and the number of rows is {found}; "
            "give every input the same number of rows, at least one",
        )
