"""Makes a model compute in float16. Inputs, outputs and the edges of bodies keep their types."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from service.core.errors import listing
from service.graph.draft import splicing
from service.graph.draft.builder import Builder
from service.graph.draft.draft import Draft
from service.graph.draft.splicing import fixed_tensor, is_standard
from service.graph.draft.structure import bodies, graphs, nodes
from service.graph.opsets.step import formal
from service.graph.opsets.supported import schema_of

_HALF, _SINGLE = ir.DataType.FLOAT16, ir.DataType.FLOAT

_LARGEST = float(np.finfo(np.float16).max)
# Below this a number keeps under five bits, and an epsilon soon becomes zero.
_SMALLEST = 1e-6
# Up to this size a constant is an operand, such as a bound or an epsilon, and not a layer's weight.
_LARGEST_OPERAND = 16

# They read either type, and their results do not depend on which.
_INDIFFERENT = ("Cast", "Shape", "Size")
_NEVER = """Bernoulli BitCast CastLike CumProd CumSum DequantizeLinear DFT Det DynamicQuantizeLinear EyeLike
    LinearAttention Multinomial QLinearMatMul QuantizeLinear RandomNormalLike RandomUniformLike Range
    STFT""".split()  # noqa: SIM905
_LAYERS = ("Conv", "ConvTranspose", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN")
# They only move numbers about, so a cast before them gains nothing.
_MOVES = """Concat Expand Flatten Gather GatherElements GatherND Identity Reshape Slice Split Squeeze Tile Transpose
    Unsqueeze""".split()  # noqa: SIM905
# These overflow float16 on ordinary inputs, as the square of 256 does.
_WIDENS = ("Exp", "Pow", "ReduceProd", "ReduceSumSquare")
# A value outside float16's range stays outside it through these, as a mask's -3e38 does until its Softmax.
_STAYS_WIDE = (*_MOVES, "Add", "Cast", "CastLike", "Clip", "Max", "Min", "Mul", "Neg", "ReduceMean", "ReduceSum")
_STAYS_WIDE += ("Sqrt", "Sub", "Sum", "Trilu", "Where")


def to_float16(draft: Draft, too_large: Collection[str] = ()) -> int:
    """Converts the draft and returns how many nodes changed. The values named in `too_large` stay float32."""
    plan = Plan(draft.graph, draft.opset, too_large)
    if not plan.operands:
        return 0
    casts = _Casts(draft)
    for result in plan.results:
        result.type = ir.TensorType(_HALF)
    for value in dict.fromkeys(node.inputs[index] for node, indices in plan.operands.items() for index in indices):
        assert value is not None
        if not value.is_graph_output() and all(use.idx in plan.operands.get(use.node, ()) for use in value.uses()):
            _halve_if_constant(value)
    for node in nodes(draft.graph):
        for index, value in enumerate(node.inputs):
            if value is not None and index in plan.operands.get(node, ()) and value.dtype != _HALF:
                node.replace_input_with(index, casts.of(value, _HALF, node))
            elif value in plan.results and value is not None and not plan.reads_float16(node, index):
                node.replace_input_with(index, casts.of(value, _SINGLE, node))
    for graph in graphs(draft.graph):
        for value in dict.fromkeys(graph.outputs):
            if value in plan.results:
                casts.restore_output(value)
    if called := sorted({function.name for function in draft.model.functions.values()}):
        draft.warnings.append(f"the functions {listing(called)} still compute in float32")
    draft.adopt(draft.model)
    return len(plan.operands)


def _halve_if_constant(value: ir.Value) -> None:
    if (array := splicing.fixed_array(value)) is None:
        return
    tensor = ir.tensor(array.astype(np.float16), name=value.name)
    value.type = ir.TensorType(_HALF)
    if (constant := value.producer()) is None:
        value.const_value = tensor
    else:
        constant.attributes.clear()
        constant.attributes["value"] = ir.AttrTensor("value", tensor)


class _Casts:
    """Adds one Cast for each value and graph, however many nodes read it."""

    def __init__(self, draft: Draft) -> None:
        self._fresh = draft.names.fresh
        self._made: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}

    def of(self, value: ir.Value, dtype: ir.DataType, reader: ir.Node) -> ir.Value:
        if (value, reader.graph) not in self._made:
            add = Builder(reader, self._fresh, f"{value.name}_")
            (cast,) = add.node(add.name(dtype.numpy().name), "Cast", [value], to=int(dtype)).outputs
            cast.type, cast.shape = ir.TensorType(dtype), None if value.shape is None else value.shape.copy()
            self._made[value, reader.graph] = cast
        return self._made[value, reader.graph]

    def restore_output(self, value: ir.Value) -> None:
        producer, graph, name = value.producer(), value.graph, value.name
        assert producer is not None
        assert graph is not None
        restored = self.of(value, _SINGLE, producer)
        value.name, restored.name = self._fresh(f"{name}_float16"), name
        restored.doc_string = value.doc_string
        restored.metadata_props.update(value.metadata_props)
        for index, output in enumerate(graph.outputs):
            if output is value:
                graph.outputs[index] = restored


class Plan:
    """Decides which nodes and values become float16. The graph must be sorted and have its types."""

    def __init__(self, graph: ir.Graph, opset: int, too_large: Collection[str]) -> None:
        # For each node that is converted, the inputs that become float16.
        self.operands: dict[ir.Node, list[int]] = {}
        self.results: dict[ir.Value, None] = {}
        self._opset = opset
        self._too_large = too_large
        self._wide: dict[ir.Value, bool] = {}
        # Floats computed only from integers, shapes and operands. float16 holds integers exactly only up to 2048.
        self._counted: set[ir.Value] = set()
        self._geometry = _geometry(graph)
        self._visit(graph)

    def reads_float16(self, node: ir.Node, index: int) -> bool:
        return index in self.operands.get(node, ()) or is_standard(node, *_INDIFFERENT)

    def _visit(self, graph: ir.Graph) -> None:
        for node in graph:
            for body in bodies(node):
                self._visit(body)
            if not is_standard(node, "Constant"):
                self._decide(node)

    def _decide(self, node: ir.Node) -> None:
        floats = [value for value in node.inputs if value is not None and value.dtype == ir.DataType.FLOAT]
        reads_wide = any(self._is_wide(value) for value in floats)
        if is_standard(node, *_WIDENS) or (reads_wide and is_standard(node, *_STAYS_WIDE)) or _makes_extreme(node):
            self._wide.update(dict.fromkeys(node.outputs, True))
        if not is_standard(node, *_LAYERS) and all(value in self._counted or _is_operand(value) for value in floats):
            if node.domain == "" and not any(bodies(node)):
                self._counted.update(node.outputs)
            return
        if reads_wide or any(self._is_wide(value) or value in self._geometry for value in node.outputs):
            return
        if is_standard(node, *_MOVES) and not any(value in self.results or _is_weight(value) for value in floats):
            return
        self._convert(node)

    def _convert(self, node: ir.Node) -> None:
        schema = schema_of(node.op_type, self._opset)
        if node.domain or schema is None or is_standard(node, *_NEVER, *_INDIFFERENT) or any(bodies(node)):
            return
        # onnxruntime loads these in float16, and then fails on the first run.
        if (
            is_standard(node, "ScatterElements", "ScatterND")
            and node.attributes.get_string("reduction", "none") != "none"
        ):
            return
        values = [value for value in (*node.inputs, *node.outputs) if value is not None and value.name]
        if not all(isinstance(value.type, ir.TensorType) for value in values):
            return
        candidates = node.inputs[:1] if is_standard(node, "Resize", "Upsample") else node.inputs
        indices = [
            index
            for index, value in enumerate(candidates)
            if value is not None
            and value.dtype == ir.DataType.FLOAT
            and "tensor(float16)" in formal(schema.inputs, index).types
        ]
        if indices:
            self.operands[node] = indices
            halved = {formal(schema.inputs, index).type_str for index in indices}
            for index, value in enumerate(node.outputs):
                if value.name and formal(schema.outputs, index).type_str in halved:
                    self.results[value] = None

    def _is_wide(self, value: ir.Value) -> bool:
        if value not in self._wide:
            tensor = value.const_value if value.is_initializer() else fixed_tensor(value)
            self._wide[value] = value.name in self._too_large or (tensor is not None and _is_extreme(tensor))
        return self._wide[value]


def _is_extreme(tensor: ir.TensorProtocol) -> bool:
    """Whether the largest magnitude is outside float16's range. Losing a few tiny weights does no harm."""
    if tensor.dtype != ir.DataType.FLOAT:
        return False
    sizes = np.abs(tensor.numpy())
    peak = float(sizes.max(initial=0, where=np.isfinite(sizes)))
    return peak > _LARGEST or 0 < peak < _SMALLEST


def _makes_extreme(node: ir.Node) -> bool:
    filler = node.attributes.get_tensor("value") if is_standard(node, "ConstantOfShape") else None
    return filler is not None and _is_extreme(filler)


def _is_operand(value: ir.Value) -> bool:
    return (tensor := fixed_tensor(value)) is not None and tensor.size <= _LARGEST_OPERAND


def _is_weight(value: ir.Value) -> bool:
    return fixed_tensor(value) is not None and not _is_operand(value)


def _geometry(graph: ir.Graph) -> set[ir.Value]:
    """The floats that scales are computed from, where rounding would change a shape."""
    pending = [value for node in nodes(graph) if is_standard(node, "Resize", "Upsample") for value in node.inputs[1:]]
    pending += [value for node in nodes(graph) if is_standard(node, "Range") for value in node.inputs]
    found: set[ir.Value] = set()
    while pending:
        if (value := pending.pop()) is not None and value.dtype == ir.DataType.FLOAT and value not in found:
            found.add(value)
            pending += producer.inputs if (producer := value.producer()) is not None else ()
    return found
