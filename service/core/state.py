"""The `state` setting: which inputs a model takes from its own outputs of the turn before."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property

from service.core.errors import Invalid, quote, suggest
from service.core.tensors import NUMPY_DTYPES, Dimension, Feeds, Signature, Spec, Value, can_match

_ROWS = "(batch)"
_CACHE_WORDS = ("past", "cache")
_TIME = re.compile(r"t|s|l|time.*|seq.*|steps?|frames?|len.*", re.IGNORECASE)
_SEND_IT = "send its first value among the inputs of the first turn, or declare its size with set_input_shapes"


class _Stateful(Signature):
    @cached_property
    def fixed_at_one_row(self) -> bool:
        """A first axis of 1 may be an LSTM's layer, and rows that ran one by one would each need their own state."""
        return False

    def row_axis(self, spec: Spec) -> int:
        """An LSTM's state is [layers, rows, features], which names the rows in its [time, rows, features] too."""
        shapes = (each.shape for each in self.outputs if each.shape and len(each.shape) == 3)
        names = {shape[1] for shape in shapes if [type(size) for size in shape] == [int, str, int]}
        return 1 if spec.has_free_rows and spec.shape and names.intersection(spec.shape[1:2]) else 0


def check_state(state: Mapping[str, str], signature: Signature) -> None:
    for name, source in state.items():
        if problem := misfit(name, source, signature):
            raise Invalid("invalid_setting", f"the setting 'state' does not fit: {problem}")


def misfit(name: str, source: str, signature: Signature) -> str | None:
    """Why the output `source` cannot feed the input `name`, and the remedy."""
    if (taken := signature.input_by_name.get(name)) is None:
        if name in signature.output_by_name and source in signature.input_by_name:
            return f"{quote(name)} is an output and {quote(source)} an input; give the input first"
        return f"the model has no input {quote(name)}; {suggest(name, signature.input_by_name)}"
    if (given := signature.output_by_name.get(source)) is None:
        return f"the model has no output {quote(source)}; {suggest(source, signature.output_by_name)}"
    pair = f"{quote(source)} ({_declared(given)}) cannot feed {quote(name)} ({_declared(taken)})"
    if taken.dtype != given.dtype or taken.dtype not in NUMPY_DTYPES or given.nullable:
        return f"{pair}; pair tensors of one type that can be sent, whose output is not optional"
    if taken.shape is None:
        return f"{pair}; declare the input's shape with set_input_shapes"
    # onnxruntime reports an output of unknown rank as a scalar.
    if given.shape and not can_match(taken.shape, given.shape):
        return f"{pair}; pair tensors of one shape"
    return None


def fitting(state: Mapping[str, str], signature: Signature) -> dict[str, str]:
    return {name: source for name, source in state.items() if misfit(name, source, signature) is None}


def with_state(signature: Signature, state: Mapping[str, str]) -> Signature:
    """Returns the signature for a caller that sends the state itself."""
    return _Stateful(signature.inputs, signature.outputs) if state else signature


def without_state(signature: Signature, state: Mapping[str, str]) -> Signature:
    """Returns the signature for a sequence's turn, without the state's inputs."""
    inputs = tuple(spec for spec in signature.inputs if spec.name not in state)
    return _Stateful(inputs, signature.outputs) if state else signature


def with_optional_state(signature: Signature, state: Collection[str]) -> Signature:
    """Returns the signature for a first turn, in which the state's inputs are optional."""
    inputs = tuple(replace(spec, has_default=True) if spec.name in state else spec for spec in signature.inputs)
    return _Stateful(inputs, signature.outputs) if state else signature


def with_named_rows(signature: Signature, row_axes: Mapping[str, int]) -> Signature:
    """Gives one name to the axes that validation showed to carry the rows, so that `zero_state` need not infer them."""

    def named(spec: Spec) -> Spec:
        if spec.shape is None or (axis := row_axes.get(spec.name)) is None:
            return spec
        return replace(spec, shape=(*spec.shape[:axis], _ROWS, *spec.shape[axis + 1 :]))

    return replace(signature, inputs=tuple(map(named, signature.inputs)))


def zero_state(state: Mapping[str, str], signature: Signature, feeds: Feeds) -> Feeds:
    """The state before a first turn with these inputs."""
    shapes = zero_shapes(state, signature, feeds)
    return {name: signature.input_by_name[name].zeros(shape) for name, shape in shapes.items()}


def zero_shapes(state: Mapping[str, str], signature: Signature, feeds: Feeds) -> dict[str, tuple[int, ...]]:
    """Infers the first state's shapes by the rules in docs/sequences.md. `next_state` catches a wrong guess."""
    sent = [spec for spec in signature.inputs if spec.is_tensor and spec.shape and feeds.get(spec.name) is not None]
    sizes = {
        declared: size
        for spec in reversed(sent)
        for declared, size in zip(spec.shape or (), feeds[spec.name].shape, strict=False)
        if isinstance(declared, str)
    }
    lead = next((spec for spec in sent if spec.name not in state), None)
    free: dict[Dimension, int] = {}
    if lead is not None and lead.shape is not None and lead.shape[0] != 1:
        for was, size in zip(lead.shape, feeds[lead.name].shape, strict=False):
            if type(was) is not int:
                free.setdefault(was, size)
    # If the state's batch axis has no name, it is also the unnamed axis of a [time, ?, features] input.
    are_unnamed = all((signature.input_by_name[name].shape or ())[1:2] == (None,) for name in state)
    rows = free[None] if are_unnamed and _is_time_first(lead) else next(iter(free.values()), None)
    return {
        name: _zero_shape(signature.input_by_name[name], signature.output_by_name[source], sizes, rows)
        for name, source in state.items()
    }


def next_state(
    state: Mapping[str, str], signature: Signature, feeds: Feeds, outputs: Mapping[str, Value], zeroed: Collection[str]
) -> Feeds:
    """The state after a turn that ran on `feeds`, of which `zeroed` came from `zero_state`."""
    for name, source in state.items():
        if outputs[source] is None:
            raise Invalid("invalid_state", f"the model did not give its state {quote(source)}; return it in every turn")
        spec, before, after = signature.input_by_name[name], feeds[name].shape, outputs[source].shape
        if not can_match(spec.shape or (), after):
            raise Invalid(
                "invalid_state",
                f"the output {quote(source)} has the shape {list(after)}, which the input {quote(name)} does not "
                "take; check the shapes of the inputs, and the `state` setting",
            )
        if name in zeroed and any(was not in (0, now) for was, now in zip(before, after, strict=True)):
            raise _untold(spec, f"zeros of the shape {list(before)} came back as {list(after)}")
    empty = [name for name, value in feeds.items() if name not in state and getattr(value, "size", 1) == 0]
    # onnxruntime's LSTM answers a chunk of no steps with a state of zeros.
    if empty and any(feeds[name].any() and not outputs[source].any() for name, source in state.items()):
        raise Invalid(
            "invalid_state", f"the input {quote(empty[0])} is empty, and the model would wipe its state; skip this turn"
        )
    # A view would keep the whole merged batch in memory.
    return {name: outputs[source].copy() for name, source in state.items()}


def _zero_shape(taken: Spec, given: Spec, sizes: Mapping[str, int], rows: int | None) -> tuple[int, ...]:
    """`rows` is None where the inputs have no free batch axis."""
    declared = taken.shape or ()
    returned = given.shape or (None,) * len(declared)
    lacks_rows = not any(size in sizes for size in declared)
    shape = []
    for axis, (size, after) in enumerate(zip(declared, returned, strict=True)):
        if isinstance(size, int) or size in sizes:
            shape.append(size if isinstance(size, int) else sizes[str(size)])
        elif isinstance(after, int):
            shape.append(after)
        elif lacks_rows and not _is_cache(size, after, rows):
            shape.append(1 if rows is None else rows)
            lacks_rows = False
        elif size is None or size != after or _is_cache(size, after, rows):
            shape.append(0)
        else:
            raise _untold(taken, f"no other input has the dimension {quote(size)} of its axis {axis}")
    return tuple(shape)


def _is_time_first(spec: Spec | None) -> bool:
    shape = spec.shape or () if spec else ()
    return len(shape) == 3 and shape[1] is None and bool(_TIME.fullmatch(str(shape[0])))


def _is_cache(size: Dimension, after: Dimension, rows: int | None) -> bool:
    name = str(size).lower()
    if "batch" in name:
        return False
    is_renamed = size is not None and size != after
    return any(word in name for word in _CACHE_WORDS) or "+" in str(after) or (is_renamed and rows is None)


def _declared(spec: Spec) -> str:
    sizes = ", ".join("?" if size is None else str(size)[:40] for size in spec.shape or ())
    return f"{spec.dtype} of unknown rank" if spec.shape is None else f"{spec.dtype} [{sizes}]"


def _untold(spec: Spec, cause: str) -> Invalid:
    return Invalid("invalid_state", f"the size of the state {quote(spec.name)} cannot be told: {cause}; {_SEND_IT}")
