"""The `columns` setting: the names of the columns of a model's one [N, F] input, in the model's order."""

from collections.abc import Sequence
from dataclasses import dataclass

from service.core.errors import Invalid, listing, quote
from service.core.tensors import Signature


@dataclass(frozen=True)
class _WithColumns(Signature):
    columns: tuple[str, ...]


def with_columns(signature: Signature, columns: Sequence[str] | None) -> Signature:
    """Returns a signature from which `columns_of` gives these names back."""
    return _WithColumns(signature.inputs, signature.outputs, tuple(columns)) if columns else signature


def columns_of(signature: Signature) -> tuple[str, ...]:
    return signature.columns if isinstance(signature, _WithColumns) else ()


def check_columns(columns: Sequence[str] | None, signature: Signature) -> None:
    if problem := columns_misfit(columns, signature):
        raise Invalid("invalid_setting", f"the setting 'columns' does not fit: {problem}")


def columns_misfit(columns: Sequence[str] | None, signature: Signature) -> str | None:
    """Why the model cannot take these columns, and the remedy."""
    if not columns:
        return None
    if len(signature.required) != 1:
        names = listing(spec.name for spec in signature.required)
        return f"it is for a model with one input, and this one has {names}; set it to null to match columns to those"
    spec = signature.required[0]
    if not spec.is_tensor or (spec.shape is not None and len(spec.shape) != 2):
        return f"the input {quote(spec.name)} is not a matrix of the shape [N, F]; set it to null"
    if spec.shape and type(width := spec.shape[1]) is int and width != len(columns):
        return (
            f"it has {len(columns)} names, and {quote(spec.name)} has {width} columns; name each, in the model's order"
        )
    return None
