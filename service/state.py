"""The `state` setting: which inputs a model takes from its own outputs of the turn before."""

from collections.abc import Mapping

import numpy as np

from service.errors import Invalid, quote, suggest
from service.tensors import NUMPY_DTYPES, Feeds, Signature, Spec


def check_state(state: Mapping[str, str], signature: Signature) -> None:
    for name, source in state.items():
        if (taken := signature.input_by_name.get(name)) is None:
            raise _unfit(f"the model has no input {quote(name)}; {suggest(name, signature.input_by_name)}")
        if (given := signature.output_by_name.get(source)) is None:
            raise _unfit(f"the model has no output {quote(source)}; {suggest(source, signature.output_by_name)}")
        if taken.dtype != given.dtype or taken.dtype not in NUMPY_DTYPES or taken.shape is None:
            raise _unfit(
                f"{quote(source)} ({given.dtype}) cannot feed {quote(name)} ({taken.dtype}); "
                "pair tensors of one type, whose input declares a shape"
            )


def without_state(signature: Signature, state: Mapping[str, str]) -> Signature:
    """What the caller of a turn sends."""
    return Signature(tuple(spec for spec in signature.inputs if spec.name not in state), signature.outputs)


def zero_state(state: Mapping[str, str], signature: Signature, feeds: Feeds) -> Feeds:
    """The state before a first turn with these inputs."""
    sizes = {
        declared: size
        for name, value in feeds.items()
        if (spec := signature.input_by_name[name]).is_tensor
        for declared, size in zip(spec.shape or (), value.shape, strict=False)
        if isinstance(declared, str)
    }
    return {name: _zeros(signature.input_by_name[name], sizes) for name in state}


def _zeros(spec: Spec, sizes: Mapping[str, int]) -> object:
    shape = [size if isinstance(size, int) else sizes.get(size or "", 1) for size in spec.shape or ()]
    return np.full(shape, "" if spec.dtype == "string" else 0, NUMPY_DTYPES[spec.dtype])


def _unfit(problem: str) -> Invalid:
    return Invalid("invalid_setting", f"the setting 'state' does not fit: {problem}")
