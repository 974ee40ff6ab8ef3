"""Converts one request's tensors between the shapes of Triton's clients and those of the model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from service.codecs.inputs import checked_feeds, require_rank
from service.codecs.oip import ragged
from service.codecs.oip.datatypes import has_batch_axis
from service.core.errors import Invalid, listing
from service.core.tensors import Feeds, Signature, Spec, Tensor
from service.schemas.triton_config import TritonConfig


class Shapes:
    """Depends only on the inputs' shapes, so requests with equal headers may share one.

    Where Triton completes a configuration, it writes a scalar as [1], and [N] as [N, 1]. A request may use either
    form, and is answered in Triton's if any of its inputs has it, or with `as_triton`.
    """

    def __init__(
        self, config: TritonConfig, signature: Signature, sent: Mapping[str, Sequence[int]], as_triton: bool = False
    ) -> None:
        self._config, self._signature, self._sent = config, signature, sent
        is_completed = config.kind == "onnx" and (as_triton or config.is_in_repository or bool(config.config))
        # The rank of the tensors that have no `dims` once any batch axis is left out.
        self._bare_rank = int(is_completed and config.is_batched is not False and has_batch_axis(signature))
        self._widened = {name for name, shape in sent.items() if is_completed and self._is_widened(name, shape)}
        self._as_triton = is_completed and (as_triton or bool(self._widened))

    def feeds(self, given: dict[str, Any], decode: Callable[[Any, Spec], Tensor]) -> Feeds:
        """Returns the checked feeds with their batch inputs. `decode` gives each input in the shape that was sent."""

        def fed(data: Any, spec: Spec) -> Tensor:
            array = decode(data, spec)
            array = (
                array.reshape(array.shape[:-1]) if spec.name in self._widened else self._config.fed(spec.name, array)
            )
            # The caller stated a shape, so a missing batch axis is a mistake.
            require_rank(array, spec)
            return array

        signature, computed = self._signature, self._config.batch_inputs.keys() - given.keys()
        if computed:
            signature = replace(signature, inputs=tuple(spec for spec in signature.inputs if spec.name not in computed))
        feeds = checked_feeds(given, signature, fed)
        if self._config.kind == "ensemble" and self._config.is_batched:
            self._require_one_batch(feeds)
        for name in computed:
            stated = self._config.batch_inputs[name]
            feeds[name] = ragged.batch_input(stated, self._source(stated))
        return feeds

    def shown(self, name: str, array: Tensor) -> Tensor:
        config = self._config
        if (stated := config.batch_outputs.get(name)) is not None:
            array = ragged.batch_output(
                name, array, config.shapes(config.listed_outputs[name])[1], self._source(stated)
            )
        elif self._as_triton and array.ndim == self._bare_rank and "dims" not in config.listed_outputs.get(name, ()):
            return array.reshape(*array.shape, 1)
        return config.shown(name, array)

    def _is_widened(self, name: str, shape: Sequence[int]) -> bool:
        spec, rank = self._signature.input_by_name.get(name), self._bare_rank
        if spec is None or spec.shape is None or self._config.sent_shape(name) is not None:
            return False
        return len(spec.shape) == rank and list(shape[rank:]) == [1]

    def _source(self, stated: Mapping[str, Any]) -> list[int]:
        """The shape of the `source_input`, after any `reshape` but before it is flattened."""
        (name,) = stated["source_input"]
        return self._config.reshaped(name, self._sent[name])

    def _require_one_batch(self, feeds: Feeds) -> None:
        """Its steps may rely on this. A Python model checks it itself, and an ONNX model takes any number of rows."""
        rows, most = sorted({len(array) for array in feeds.values()}), self._config.config["max_batch_size"]
        if len(rows) > 1 or (rows and rows[0] > most):
            raise Invalid(
                "invalid_shape",
                f"the inputs have {listing(rows)} rows; send the same number in each, "
                f"up to the `max_batch_size` of {most}",
            )
