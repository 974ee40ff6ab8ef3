"""One turn of a sequence: the caller's inputs and the state go in, the caller's outputs and the next state come out."""

import math
from collections.abc import Callable

from service.core.errors import Invalid, TooLarge, listing
from service.core.state import next_state, with_named_rows, with_optional_state, zero_shapes, zero_state
from service.core.tensors import NUMPY_DTYPES, Feeds
from service.models.onnx import OnnxServable
from service.models.servable import Servable
from service.scheduling.execution import Answer


class Turn:
    """Changes nothing by itself: `Sequences` keeps its `state` once the caller's reply is ready."""

    def __init__(self, servable: Servable, number: int, state: Feeds | None, max_bytes: int) -> None:
        self.servable = servable
        self.number = number
        self.state = state
        self.signature = with_optional_state(servable.signature, servable.settings.state)
        self._max_bytes = max_bytes

    async def run(self, feeds: Feeds, outputs: tuple[str, ...], deadline: float, is_gone: Callable[[], bool]) -> Answer:
        pairs = self.servable.settings.state
        if self.state is not None and (sent := [name for name in pairs if name in feeds]):
            raise Invalid(
                "invalid_state",
                f"the sequence keeps {listing(sent)} itself; send state only with `start`, or not at all",
            )
        zeros = self._zeros(feeds) if self.state is None else {}
        feeds = feeds | (self.state or zeros)
        names = tuple(dict.fromkeys((*outputs, *pairs.values())))
        answer = await self.servable.predict(feeds, names, deadline, is_gone)
        self.state = next_state(pairs, self.signature, feeds, dict(zip(names, answer.outputs, strict=True)), zeros)
        return Answer(answer.outputs[: len(outputs)], answer.devices, answer.fallback)

    def _zeros(self, feeds: Feeds) -> Feeds:
        missing = {name: source for name, source in self.servable.settings.state.items() if name not in feeds}
        proven = self.servable.analysis.row_axes if isinstance(self.servable, OnnxServable) else None
        signature = with_named_rows(self.signature, proven.inputs) if proven else self.signature
        # Check the size before allocating, since a few bytes of input can ask for any number of rows.
        size = sum(
            math.prod(shape) * NUMPY_DTYPES[signature.input_by_name[name].dtype].itemsize
            for name, shape in zero_shapes(missing, signature, feeds).items()
        )
        require_state_fits(size, self._max_bytes)
        return zero_state(missing, signature, feeds)


def state_bytes(state: Feeds) -> int:
    return sum(value.nbytes + (sum(map(len, value.flat)) if value.dtype.hasobject else 0) for value in state.values())


def require_state_fits(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise TooLarge(
            "state_too_large",
            f"the sequence's state would take {size} bytes, over the limit of {max_bytes}; "
            "send fewer rows, end the sequence sooner, or raise max_state_mb",
        )
