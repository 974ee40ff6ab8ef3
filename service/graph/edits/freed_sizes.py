"""Runs an edited model at sizes that only it accepts, since a comparison with its parent never reaches them."""

from collections.abc import Mapping

import numpy as np

from service.core.tensors import Feeds, Signature, Spec
from service.graph.edits.trial import Trial
from service.graph.probes import resized
from service.runtime.session import Fault, SessionError
from service.schemas.comparison import FreedSize

# An input's name, and one of its axes.
_Axis = tuple[str, int]


def try_freed_sizes(parent: Signature, child: Trial, inputs: Mapping[str, str], feeds: Feeds) -> list[FreedSize]:
    """`inputs` maps the child's names to the parent's, and `feeds` is a request that the child answers."""
    shapes = {name: value.shape for name, value in feeds.items() if isinstance(value, np.ndarray) and value.size}
    free = {
        (name, axis): declared
        for name, shape in shapes.items()
        for axis in range(len(shape))
        if not isinstance(declared := _declared(child.signature.input_by_name.get(name), axis), int)
    }
    freed = [
        (name, axis)
        for name, axis in free
        if isinstance(_declared(parent.input_by_name.get(inputs.get(name, "")), axis), int)
    ]
    found, tried = [], set[_Axis]()
    for name, axis in freed:
        if (name, axis) in tried:
            continue
        # Axes that may have to stay equally long change together.
        group = {
            (other, at)
            for (other, at), label in free.items()
            if shapes[other][at] == shapes[name][axis] and (at == axis or (label and label == free[name, axis]))
        }
        tried |= group
        found.append(_try(child, feeds, shapes, group, (name, axis)))
    return found


def warning_about(freed: FreedSize) -> str:
    remedy = "use the edit `dynamic_batch` to free the batch size" if freed.axis == 0 else "keep that size fixed"
    return f"the result accepts {freed.input!r} with the shape {freed.shape}, but fails on it ({freed.error}); {remedy}"


def _declared(spec: Spec | None, axis: int) -> int | str | None:
    return spec.shape[axis] if spec and spec.shape and axis < len(spec.shape) else None


def _try(
    child: Trial, feeds: Feeds, shapes: Mapping[str, tuple[int, ...]], group: set[_Axis], lead: _Axis
) -> FreedSize:
    name, axis = lead
    failures = []
    # Twice the size may exceed a limit of the model, such as its table of positions.
    for size in filter(None, (shapes[name][axis] * 2, shapes[name][axis] // 2)):
        wanted = {
            each: [size if (each, at) in group else was for at, was in enumerate(shapes[each])] for each, _ in group
        }
        found = FreedSize(input=name, axis=axis, shape=wanted[name])
        try:
            child.answers([resized(feeds, wanted)])
        except SessionError as error:
            if error.fault is Fault.OUT_OF_MEMORY:
                raise
            failures.append(found.model_copy(update={"error": str(error)}))
        else:
            return found
    return failures[0]
