"""The node cases that the onnx package generates, and whether an answer is the one that a case expects."""

import warnings
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    # By name: arrays, lists of them for sequences, and None for an absent optional.
    inputs: dict[str, Any]
    outputs: dict[str, Any]
    rtol: float
    atol: float

    @property
    def operators(self) -> set[str]:
        return {node.op_type for node in self.model.graph.node}

    def mismatch(self, found: dict[str, Any]) -> str | None:
        """How an answer differs from the expected one, if it does."""
        return mismatch(self.outputs, found, self.rtol, self.atol)


@cache
def all_cases() -> list[Case]:
    with warnings.catch_warnings(action="ignore"):
        generated = load_model_tests(kind="node")
    cases = []
    for each in generated:
        ((inputs, outputs),) = each.data_sets
        graph = each.model.graph
        named = _named(graph.input, inputs), _named(graph.output, outputs)
        cases.append(Case(each.name, each.model, *named, each.rtol, each.atol))
    return sorted(cases, key=lambda case: case.name)


def mismatch(expected: dict[str, Any], found: dict[str, Any], rtol: float, atol: float) -> str | None:
    if expected.keys() != found.keys():
        return f"the outputs are {sorted(found)}, not {sorted(expected)}"
    for name, value in expected.items():
        if problem := _mismatch(value, found[name], rtol, atol):
            return f"{name}: {problem}"
    return None


def is_narrow(value: Any) -> bool:
    """Whether it is an array of one of ml_dtypes' types."""
    return isinstance(value, np.ndarray) and value.dtype.type.__module__ == "ml_dtypes"


def is_float(array: np.ndarray) -> bool:
    return "float" in array.dtype.name


def _mismatch(expected: Any, found: Any, rtol: float, atol: float) -> str | None:
    if type(expected) is not type(found):
        return f"{type(found).__name__}, not {type(expected).__name__}"
    if isinstance(expected, list):
        return mismatch(dict(enumerate(expected)), dict(enumerate(found)), rtol, atol)
    if expected is None:
        return None
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return f"{found.dtype}{list(found.shape)}, not {expected.dtype}{list(expected.shape)}"
    with np.errstate(all="ignore"):
        if is_float(expected):
            is_right = np.isclose(found.astype(np.float64), expected.astype(np.float64), rtol, atol, equal_nan=True)
        else:
            is_right = np.asarray(found == expected)
    if is_right.all():
        return None
    wrong = ~is_right
    return f"{wrong.sum()} of {wrong.size} elements differ, first {found[wrong][0]} for {expected[wrong][0]}"


def _named(declared: Any, values: list[Any]) -> dict[str, Any]:
    return {each.name: _value(value) for each, value in zip(declared, values, strict=True)}


def _value(value: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, list):
        return [_value(item) for item in value]
    array = onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    return array.astype(object) if array.dtype.kind == "U" else array
