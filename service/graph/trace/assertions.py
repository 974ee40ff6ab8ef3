"""Checks what a request asserts about a model and its outputs. `sanity` has the checks for NaN and infinity."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from service.codecs.inputs import UNNAMED_ARRAY
from service.codecs.json_values import decode_unnamed
from service.codecs.npy import convert_array
from service.codecs.run_request import read_file
from service.core.errors import Invalid, ServiceError, listing, nearest, quote, suggest
from service.core.tensors import Value, can_match, kind_of
from service.graph.trace.engine import Engine, Values
from service.graph.trace.summaries import shown, summarize
from service.graph.trace.tracing import standard_operators
from service.runtime.agreement import MERGED_TOLERANCE, difference, first_mismatch
from service.runtime.inspection import runtime_operators
from service.schemas.runs import Assertions, Fact, Failure

_WIDEST = {"f": "float64", "c": "float64", "i": "int64", "u": "uint64", "b": "bool", "O": "string"}


class Judge:
    def __init__(self, wanted: Assertions, engine: Engine, turns: int, max_bytes: int) -> None:
        self._wanted = wanted
        self._engine = engine
        self._names = engine.signature.output_names
        self._turns = turns
        self._expected = self._expected_turns(max_bytes)
        self._op_counts = {self._operator(name, count): count for name, count in wanted.op_counts.items()}
        self.warnings: list[str] = []
        self._is_partial = wanted.outputs_file is None if wanted.partial is None else wanted.partial
        # The outputs that have been reported for having no expected value.
        self._lacking: set[str] = set()
        loosest = max(engine.tolerances.values(), default=0)
        if self._expected and None in (wanted.rtol, wanted.atol) and loosest > MERGED_TOLERANCE:
            rtol, atol = wanted.or_default(loosest)
            self.warnings.append(f"for this graph and device the tolerance is up to rtol {rtol:g}, atol {atol:g}")

    def of_model(self) -> Iterator[Failure]:
        count = self._wanted.output_count
        if count not in (None, len(self._names)):
            message = f"expected {count} outputs, found {len(self._names)}: {listing(self._names)}"
            yield Failure(assertion="output_count", message=message, expected=count, found=len(self._names))
        counts = self._engine.graph.op_counts
        for op_type, wanted in self._op_counts.items():
            if counts[op_type] != wanted:
                message = f"expected {wanted} nodes of {quote(op_type)}, found {counts[op_type]}"
                yield Failure(assertion="op_counts", message=message, expected=wanted, found=counts[op_type])
        if len(self._expected) not in (0, self._turns):
            message = f"expected the outputs of {len(self._expected)} turns, found {self._turns}"
            yield Failure(assertion="outputs", message=message, expected=len(self._expected), found=self._turns)
        asserted = dict.fromkeys(("outputs", name) for turn in self._expected for name in turn)
        for assertion, name in (*asserted, *(("output_facts", name) for name in self._wanted.output_facts)):
            if name not in self._names:
                message = f"expected an output {quote(name)}, found {listing(self._names)}"
                fields = {"assertion": assertion, "expected": name, "found": self._names, "output": name}
                yield Failure.model_validate(fields | {"message": message})

    def of_turn(self, number: int, answer: Values, sizes: Mapping[str, int]) -> Iterator[Failure]:
        """Yields the failures of one turn. `sizes` has the sizes of the named dimensions in its inputs."""
        for name, fact in self._wanted.output_facts.items():
            if name in answer and (failure := self._against_fact(name, fact, answer[name], sizes)):
                yield failure
        turn = self._expected[number] if number < len(self._expected) else {}
        for name, expected in turn.items():
            if name in answer and (failure := self._against_value(name, expected, answer[name])):
                yield failure
        if turn and not self._is_partial:
            yield from self._unchecked({name: value for name, value in answer.items() if name not in turn})

    def _unchecked(self, outputs: Values) -> Iterator[Failure]:
        for name, value in outputs.items():
            if value is None or name in self._lacking:
                continue
            self._lacking.add(name)
            if isinstance(value, np.ndarray):
                message = (
                    f"the expected outputs lack {quote(name)}, so it was not checked; "
                    "add it, or assert `partial` (--assert-partial) to check only those that are given"
                )
                yield Failure(assertion="outputs", message=message, expected=None, found=name, output=name)
            else:
                self.warnings.append(
                    f"the expected outputs lack {quote(name)}, which npz cannot hold; it is not checked"
                )

    def _operator(self, name: str, count: int) -> str:
        """Resolves an operator's spelling, since asserting a count of 0 for `conv` or `Cnov` could never fail."""
        present = self._engine.graph.op_counts
        bare = name if name in present else re.split(r"[.:]", name)[-1]
        if bare in present:
            return bare
        known = [*standard_operators(), *runtime_operators(), *present]
        match = nearest(bare, known, cutoff=0.75)
        if match is not None and match.lower() != bare.lower() and not count:
            raise Invalid(
                "invalid_request", f"there is no operator {quote(name)} to count; did you mean {quote(match)}?"
            )
        return match if match is not None and match.lower() == bare.lower() else name

    def _expected_turns(self, max_bytes: int) -> list[dict[str, Any]]:
        given = self._wanted.outputs
        if self._wanted.outputs_file is not None:
            arrays = read_file(self._wanted.outputs_file, max_bytes, "the file of expected outputs")
            given = [self._named(turn) for turn in arrays] if isinstance(arrays, list) else self._named(arrays)
        if given is None:
            return []
        if not (given if isinstance(given, dict) else any(given)):
            raise Invalid("invalid_request", "the expected outputs are empty, so nothing could fail; give at least one")
        return given if isinstance(given, list) else [*[{}] * (self._turns - 1), given]

    def _named(self, arrays: Any) -> dict[str, Any]:
        if isinstance(arrays, dict) and (arrays.keys() != {UNNAMED_ARRAY} or UNNAMED_ARRAY in self._names):
            return arrays
        if len(self._names) > 1:
            raise Invalid(
                "invalid_request", f"the expected output has no name; save an npz with the keys {listing(self._names)}"
            )
        return {self._names[0]: arrays[UNNAMED_ARRAY] if isinstance(arrays, dict) else arrays}

    def _against_fact(self, name: str, fact: Fact, value: Value, sizes: Mapping[str, int]) -> Failure | None:
        summary = summarize(name, value)
        dtype = self._engine.signature.output_by_name[name].dtype if isinstance(value, list) else summary.dtype
        for size in fact.shape or ():
            if isinstance(size, str) and size not in sizes:
                remedy = suggest(size, sizes) if sizes else "write a number"
                raise Invalid("unknown_symbol", f"the model's inputs have no dimension {quote(size)}; {remedy}")
        shape = fact.shape and [sizes[size] if isinstance(size, str) else size for size in fact.shape]
        fits = shape is None or (summary.shape is not None and can_match(shape, summary.shape))
        if fits and (fact.dtype is None or fact.dtype.strip().lower() == dtype):
            return None
        return Failure(
            assertion="output_facts",
            message=f"expected {quote(name)} to be {_fact(fact.dtype, shape)}, found {_fact(dtype, summary.shape)}",
            expected=fact.model_dump(exclude_unset=True),
            found={"dtype": dtype, "shape": summary.shape},
            output=name,
        )

    def _against_value(self, name: str, given: Any, found: Value) -> Failure | None:
        expected = _shaped_like(given, found, name)
        rtol, atol = self._wanted.or_default(self._engine.tolerances[name])
        measured = difference([(expected, found)], rtol, atol)
        if measured.reason is not None:
            forms = [summarize(name, value) for value in (expected, found)]
            return Failure(
                assertion="outputs",
                message=f"{quote(name)} is not of the expected form: {measured.reason}",
                expected={"dtype": forms[0].dtype, "shape": forms[0].shape},
                found={"dtype": forms[1].dtype, "shape": forms[1].shape},
                output=name,
            )
        if (first := first_mismatch(expected, found, rtol, atol)) is None:
            return None
        first = shown(first)
        extent = f"{measured.mismatches} of {measured.elements} elements differ"
        if measured.is_float:
            extent += f", by up to {measured.max_abs_diff:.3g} (rtol {rtol:g}, atol {atol:g})"
        message = f"expected {first.expected!r} at {first.position} of {quote(name)}, found {first.found!r}; {extent}"
        return Failure(assertion="outputs", message=message, output=name, **first._asdict())


def _fact(dtype: str | None, shape: Any) -> str:
    sizes = None if shape is None else f"[{', '.join('?' if size is None else str(size) for size in shape)}]"
    return " ".join(filter(None, (dtype, sizes))) or "absent"


def _shaped_like(given: Any, found: Value, name: str) -> Value:
    """Converts an expected value to the kind of value that was found, which decides whether a tolerance applies."""
    if given is None:
        return None
    if isinstance(found, list) and isinstance(given, list):
        return [
            _shaped_like(item, found[min(at, len(found) - 1)] if found else None, name) for at, item in enumerate(given)
        ]
    if isinstance(found, dict) and isinstance(given, dict):
        if any(isinstance(item, list | dict) for item in given.values()):
            raise Invalid("invalid_value", f"the expected output {quote(name)} is a map; give each key one number")
        keys = {str(key): key for key in found}
        return {keys.get(key, key): _decoded(item, "float64", name).tolist() for key, item in given.items()}
    kind = kind_of(found.dtype) if isinstance(found, np.ndarray) else "f"
    if isinstance(given, np.ndarray):
        # An array that cannot be of that kind is compared as it is, and differs.
        with contextlib.suppress(Invalid):
            return given if given.dtype.kind == kind else convert_array(given, _WIDEST[kind], name)
        return given
    array = _decoded(given, _WIDEST[kind], name)
    # Nested JSON arrays cannot show the sizes that follow a 0.
    is_cut_short = not array.size and isinstance(found, np.ndarray) and found.shape[: array.ndim] == array.shape
    return array.reshape(found.shape) if is_cut_short else array


def _decoded(given: Any, dtype: str, name: str) -> Value:
    try:
        return decode_unnamed(given, dtype)
    except ServiceError as error:
        # The error's own context names `dtype`, which is only the type that values are compared in.
        raise type(error)(error.code, error.text).within(f"the expected output {quote(name)}") from None
