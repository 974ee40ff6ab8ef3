"""Control inputs, by which a model learns where a sequence starts and ends, and which sequence a turn belongs to."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from service.core.errors import Invalid, quote
from service.core.tensors import NUMPY_DTYPES, Tensor

_FLAG_DTYPES = {"int32_false_true": "int32", "fp32_false_true": "float32", "bool_false_true": "bool"}
_ID_DTYPES = {f"TYPE_{dtype.upper()}": dtype for dtype in ("uint64", "int64", "uint32", "int32", "string")}


class Control(NamedTuple):
    name: str
    # START, END, READY or CORRID.
    kind: str
    dtype: str
    # The values for false and for true. CORRID has none.
    flags: tuple[float, ...] = ()

    @classmethod
    def of(cls, control_input: Mapping[str, Any]) -> Self:
        """Reads a `control_input`. Raises Invalid where Triton would refuse it."""
        name, controls = control_input.get("name", ""), control_input.get("control", ())
        if not name or len(controls) != 1:
            raise _invalid(name, "a `name` and one `control`")
        (control,) = controls
        kind = control.get("kind", "START").removeprefix("CONTROL_SEQUENCE_")
        stated = [key for key in _FLAG_DTYPES if key in control]
        if kind == "CORRID":
            if stated or control.get("data_type") not in _ID_DTYPES:
                raise _invalid(name, f"only a `data_type`, one of {', '.join(_ID_DTYPES)}")
            return cls(name, kind, _ID_DTYPES[control["data_type"]])
        if len(stated) != 1 or len(control[stated[0]]) != 2:
            raise _invalid(name, f"two values in one of {', '.join(_FLAG_DTYPES)}")
        return cls(name, kind, _FLAG_DTYPES[stated[0]], tuple(control[stated[0]]))

    def tensor(self, shape: tuple[int, ...], sequence_id: str, start: bool, end: bool) -> Tensor:
        # No slot is ever run without a request, so each is ready.
        is_set = {"START": start, "END": end}.get(self.kind, True)
        return np.full(shape, self.flags[is_set] if self.flags else self._id(sequence_id), NUMPY_DTYPES[self.dtype])

    def _id(self, sequence_id: str) -> int | str:
        if self.dtype == "string":
            return sequence_id
        most = int(np.iinfo(self.dtype).max)
        # With a leading zero, two sequences would look like one to the model.
        if sequence_id.isascii() and sequence_id.isdigit() and sequence_id[0] != "0" and int(sequence_id) <= most:
            return int(sequence_id)
        raise Invalid(
            "invalid_request",
            f"the model takes the sequence's id as {self.dtype} in {quote(self.name)}, which cannot hold "
            f"{quote(sequence_id)}; send a number from 1 to {most}",
        )


def _invalid(name: str, wanted: str) -> Invalid:
    return Invalid("invalid_config", f"the `control_input` {quote(name)} is not valid; give it {wanted}")
