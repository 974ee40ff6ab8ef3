"""Checks and converts the tensors that one model passes to another, and those that it gets back."""

from service.codecs.oip.classification import as_tensor
from service.codecs.oip.shapes import Shapes
from service.codecs.oip.tensors import passed_input
from service.core.errors import Invalid, quote, suggest
from service.core.tensors import Feeds, Signature, Tensor, Value
from service.schemas.triton_config import TritonConfig

_MOST_REMEMBERED = 512


class Adapter:
    """For all calls whose inputs have the same types and shapes, and that ask for the same outputs."""

    def __init__(self, config: TritonConfig, signature: Signature, inputs: Feeds, outputs: tuple[str, ...]) -> None:
        self.config, self._signature, known = config, signature, signature.output_by_name
        self.names = outputs or config.outputs or signature.output_names
        for name in self.names:
            if name not in known:
                raise Invalid("unknown_output", f"the model has no output {quote(name)}; {suggest(name, known)}")
        self._classes = [known[name].classes for name in self.names]
        self._shapes = Shapes(config, signature, {name: array.shape for name, array in inputs.items()}, as_triton=True)
        # Set once such inputs have passed their checks unchanged, which takes longer than the rest of a step.
        self._are_feeds = False

    def feeds(self, inputs: Feeds) -> Feeds:
        if self._are_feeds:
            return inputs
        feeds, specs = self._shapes.feeds(inputs, passed_input), self._signature.input_by_name
        # The strings for an ONNX model are checked each time, since they must be UTF-8.
        self._are_feeds = len(feeds) == len(inputs) and all(
            feeds[name].shape == array.shape and (specs[name].takes_bytes or not array.dtype.hasobject)
            for name, array in inputs.items()
        )
        return feeds

    def takes_stacks(self, first: Feeds) -> bool:
        """Whether requests like this one pass unchanged, so that the check of one holds for all. Raises if it fails."""
        self.feeds(first)
        return self._are_feeds and not self.config.batch_outputs

    def shown(self, values: list[Value]) -> dict[str, Tensor]:
        outputs = {}
        for name, classes, value in zip(self.names, self._classes, values, strict=True):
            if value is not None:
                outputs[name] = self._shapes.shown(name, as_tensor(value, classes) if classes else value)
        return outputs


class Adapters:
    """Those of one version."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._known: dict[tuple[object, ...], Adapter] = {}

    def of(self, config: TritonConfig, inputs: Feeds, outputs: tuple[str, ...]) -> Adapter:
        key: tuple[object, ...] = outputs
        for name, array in inputs.items():
            key += ((name, array.dtype, array.shape),)
        if (found := self._known.get(key)) is None or found.config is not config:
            if len(self._known) >= _MOST_REMEMBERED:
                self._known.clear()
            found = self._known[key] = Adapter(config, self._signature, inputs, outputs)
        return found
