"""One turn of a sequence: the caller's inputs and the state go in, the caller's outputs and the next state come out."""

import math
from collections.abc import Callable
from dataclasses import replace

from service.codecs.oip.initial_state import initial_tensor
from service.codecs.sequence import SequenceStep
from service.core.errors import Invalid, TooLarge, listing
from service.core.request_context import current_request
from service.core.state import next_state, with_named_rows, with_optional_state, zero_shapes, zero_state
from service.core.tensors import NUMPY_DTYPES, Feeds
from service.models.onnx import OnnxServable
from service.models.servable import Servable
from service.scheduling.execution import Answer


class Turn:
    """Changes nothing by itself: `Sequences` keeps its `state` once the caller's reply is ready."""

    def __init__(
        self, servable: Servable, step: SequenceStep, number: int, state: Feeds | None, max_bytes: int, slot: int | None
    ) -> None:
        self.servable = servable
        self.number = number
        self.state = state
        self._config = config = servable.triton_config
        # A caller may send the first state, or the controls, itself.
        optional = {*servable.settings.state, *(control.name for control in config.controls)}
        self.signature = with_optional_state(servable.signature, optional)
        self._step, self._max_bytes, self._slot = step, max_bytes, slot

    async def run(self, feeds: Feeds, outputs: tuple[str, ...], deadline: float, is_gone: Callable[[], bool]) -> Answer:
        pairs = self.servable.settings.state
        if self.state is not None and (sent := [name for name in pairs if name in feeds]):
            raise Invalid(
                "invalid_state",
                f"the sequence keeps {listing(sent)} itself; send state only with `start`, or not at all",
            )
        rows = self._rows(feeds)
        state = self._initial_state(feeds, rows) if self.state is None else self.state
        feeds = feeds | self._controls(feeds, rows) | state
        zeros = self._zeros(feeds) if self.state is None else {}
        feeds |= zeros
        names = tuple(dict.fromkeys((*outputs, *pairs.values())))
        token = current_request.set(current_request.get()._replace(sequence_slot=self._slot))
        try:
            answer = await self.servable.predict(feeds, names, deadline, is_gone)
        finally:
            current_request.reset(token)
        self.state = next_state(pairs, self.signature, feeds, dict(zip(names, answer.outputs, strict=True)), zeros)
        return replace(answer, outputs=answer.outputs[: len(outputs)])

    def _rows(self, feeds: Feeds) -> int:
        """The size of Triton's batch axis, which is 1 if there is none."""
        flat = self._config.flat_inputs
        sizes = (len(value) for name, value in feeds.items() if getattr(value, "ndim", 0) and name not in flat)
        return next(sizes, 1) if self._config.is_batched is not False else 1

    def _controls(self, feeds: Feeds, rows: int) -> Feeds:
        """Each has one value for each row, in as many axes as the model declares."""
        controls = {}
        for control in self._config.controls:
            if control.name not in feeds:
                require_state_fits(rows * NUMPY_DTYPES[control.dtype].itemsize, self._max_bytes)
                declared = self.signature.input_by_name[control.name].shape
                if declared is None:
                    declared = (None, 1) if self._config.is_batched else (1,)
                shape = tuple(1 if axis or size == 1 else rows for axis, size in enumerate(declared))
                controls[control.name] = control.tensor(shape, self._step.id, self._step.start, self._step.end)
        return controls

    def _initial_state(self, feeds: Feeds, rows: int) -> Feeds:
        """The part of the first state that the configuration gives a shape, and maybe values."""
        config, state = self._config, {}
        for name, dims in config.initial_dims.items():
            if name in self.servable.settings.state and name not in feeds:
                spec = self.signature.input_by_name[name]
                shape = [rows] * bool(config.is_batched) + dims if spec.shape else []
                require_state_fits(math.prod(shape) * NUMPY_DTYPES[spec.dtype].itemsize, self._max_bytes)
                state[name] = spec.zeros(shape)
                if name in config.initial_data:
                    state[name][...] = initial_tensor(config.initial_data[name], spec.dtype, dims if shape else [])
        return state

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
