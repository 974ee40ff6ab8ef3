"""The node builder. It writes into an ONNX message here, and into an onnx-ir graph in `draft/builder.py`.

Edits work on onnx-ir. Guards and checks cannot: the rest of the user's file must stay exactly as it is, and a round
trip through onnx-ir would rename and rewrite parts of it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any, Generic, TypeVar

import numpy as np
import numpy.typing as npt
import onnx

_Operand = TypeVar("_Operand")
_Value = TypeVar("_Value")


class NodeBuilder(ABC, Generic[_Operand, _Value]):
    """Names and adds nodes and constants. `fresh` makes a name unique."""

    def __init__(self, fresh: Callable[[str], str], prefix: str) -> None:
        self._fresh, self._prefix = fresh, prefix

    def __call__(self, op_type: str, *operands: _Operand, output: str = "", **attributes: Any) -> _Value:
        """Adds a node with one output, which shares the node's name unless `output` gives another."""
        name = self.name(op_type)
        return self._add(name, op_type, operands, output or name, attributes)

    def constant(self, value: Any, dtype: npt.DTypeLike = np.float32, role: str = "Constant") -> _Value:
        """Adds a Constant node. It is not an initializer, since a function cannot have those."""
        name = self.name(role)
        return self._add(name, "Constant", (), name, {"value": onnx.numpy_helper.from_array(np.array(value, dtype))})

    def name(self, role: str = "") -> str:
        return self._fresh(self._prefix + role)

    @abstractmethod
    def _add(
        self, name: str, op_type: str, operands: Sequence[_Operand], output: str, attributes: dict[str, Any]
    ) -> _Value: ...


class ProtoBuilder(NodeBuilder[str, str]):
    """Appends to `graph`, which may need sorting afterwards. Its names are `prefix` and a number."""

    def __init__(self, graph: onnx.GraphProto, prefix: str, numbers: Iterator[int] | None = None) -> None:
        self.graph, self.numbers = graph, numbers or count()
        super().__init__(lambda _: f"{prefix}{next(self.numbers)}", prefix)

    def on(self, graph: onnx.GraphProto) -> "ProtoBuilder":
        """A builder for another graph of the model, whose names never clash with this one's."""
        return ProtoBuilder(graph, self._prefix, self.numbers)

    def _add(self, name: str, op_type: str, operands: Sequence[str], output: str, attributes: dict[str, Any]) -> str:
        self.graph.node.append(onnx.helper.make_node(op_type, operands, [output], name, **attributes))
        return output
