"""Folds constants, drops no-ops and merges nodes. Functions are left as they are.

Of onnxscript's optimizer this runs the constant folder and a few rules. Its full pipeline changes answers: it drops
`x + 1e-12` as adding zero, folds Bernoulli, and reads the defaults of weights that a request can set.
"""

import contextlib
import math
from collections.abc import Iterator

import onnx_ir as ir
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules import common as rules

from service.graph.draft.draft import Draft
from service.graph.draft.extra_inference import of_ml_operators
from service.graph.draft.splicing import fixed_tensor, is_standard, weights_as_inputs
from service.graph.draft.structure import drop_nodes, drop_unneeded, graphs, nodes, own_values
from service.graph.edits.optimize import fusions
from service.schemas.edits import refused

_RULES = (
    rules.no_op_transpose_rule,
    rules.transpose_transpose_rule,
    rules.successive_relu_rule,
    rules.fuse_pad_into_conv_rule,
)
# onnx's reference evaluator does the folding. On pools, Resize and an old Softmax it differs from onnxruntime.
_FOLDED = """Abs Add And ArgMax ArgMin Cast Ceil Clip Concat ConstantOfShape Cos CumSum Div Einsum Equal Erf Exp Expand
    EyeLike Flatten Floor Gather GatherElements GatherND Gemm Greater GreaterOrEqual Less LessOrEqual Log MatMul Max
    Mean Min Mod Mul Neg Not Or Pad Pow Range Reciprocal ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare Relu Reshape Round Sigmoid Sign Sin Slice Sqrt Squeeze Sub Sum Tanh Tile Transpose Trilu
    Unsqueeze Where Xor""".split()  # noqa: SIM905
# onnxscript rewrites these with the operators of opset 18, whatever the model's own, and misreads `keepdims`.
_SEQUENCE_OPERATORS = ("SplitToSequence", "ConcatFromSequence")
# scikit-learn puts them before its dense layers. They keep the shape, but onnx infers nothing about them.
# How much one fold may add to the file.
_MOST_BYTES_ADDED = 2**12
_MOST_ROUNDS = 8
# Metadata that onnxscript adds. It is removed so that equal graphs save to equal files.
_TRACES = (rewriter.RULE_NAME_TAG, "pkg.onnxscript.optimizer.folded_from")


def optimize(draft: Draft) -> None:
    if advice := weights_as_inputs(draft.graph):
        draft.warnings.append(f"optimize folds only fixed weights, and {advice}")
    # Each round may uncover more: a folded shape lets inference find the rank that a Gemm needs.
    for _ in range(_MOST_ROUNDS):
        before = len(nodes(draft.graph))
        for value, found in of_ml_operators(draft.graph):
            if value.shape is None and found.shape is not None:
                value.type, value.shape = found.type, found.shape.copy()
        with _interface_kept(draft.model), _sizes_unnamed(draft.graph), _sequences_hidden(draft.graph):
            _fold(draft.model)
        draft.reindex()
        fusions.merge_nodes(draft)
        drop_unneeded(draft.graph)
        draft.adopt(draft.model)
        draft.settle()
        if len(nodes(draft.graph)) == before:
            break


def _fold(model: ir.Model) -> None:
    fusions.mark_no_ops(model.graph)
    before = nodes(model.graph)
    try:
        _lift_constants(model.graph)
        rewriter.RewritePass(_RULES)(model)
        optimizer.fold_constants_ir(
            model,
            onnx_shape_inference=True,
            output_size_limit=_MOST_BYTES_ADDED,
            should_fold=_should_fold,
        )
        _lift_constants(model.graph)
    except (RuntimeError, ValueError) as error:
        raise refused(f"the optimizer failed ({error}); leave this edit out") from None
    # A branch that was not taken would still count among the readers of a value.
    for node in set(before).difference(nodes(model.graph)):
        node.resize_inputs(0)
    for graph in graphs(model.graph):
        for weight in graph.initializers.values():
            # A weight that replaces an If's output has inherited that output's less precise shape.
            assert weight.const_value is not None
            weight.shape = ir.Shape(weight.const_value.shape.numpy())
        for holder in (*graph, *own_values(graph)):
            for key in _TRACES:
                holder.metadata_props.pop(key, None)


def _lift_constants(graph: ir.Graph) -> None:
    """Turns each Constant node into an initializer. onnx-ir's own pass skips those that are outputs."""
    for each in graphs(graph):
        constants = [node for node in each if is_standard(node, "Constant")]
        for (old,) in (node.outputs for node in constants):
            tensor = fixed_tensor(old)
            assert tensor is not None
            weight = ir.Value(name=old.name, type=ir.TensorType(tensor.dtype), const_value=tensor)
            weight.shape, weight.doc_string = ir.Shape(tensor.shape.numpy()), old.doc_string
            weight.metadata_props.update(old.metadata_props)
            each.register_initializer(weight)
            old.replace_all_uses_with(weight, replace_graph_outputs=True)
        drop_nodes(each, constants)


def _should_fold(node: ir.Node) -> bool:
    """Whether to fold a node whose inputs are all constant: only if that is safe and hardly grows the file."""
    result = node.outputs[0]
    if not is_standard(node, *_FOLDED):
        return False
    if result.dtype in (None, ir.DataType.STRING) or result.shape is None or not result.shape.is_static():
        return False
    assert result.dtype is not None
    freed = {value.const_value for value in node.inputs if value is not None and len(value.consumers()) == 1}
    freed_bytes = sum(tensor.nbytes for tensor in freed if tensor is not None and tensor.dtype != ir.DataType.STRING)
    return math.prod(result.shape.numpy()) * result.dtype.itemsize <= freed_bytes + _MOST_BYTES_ADDED


@contextlib.contextmanager
def _interface_kept(model: ir.Model) -> Iterator[None]:
    """Hides from onnxscript what it must neither use nor change: functions, defaults and declared output shapes."""
    graph = model.graph
    functions = dict(model.functions)
    defaults = {value: value.const_value for value in graph.inputs if value.is_initializer()}
    declarations = [
        (value.name, value.type, None if value.shape is None else value.shape.copy(), value.doc_string)
        for value in (*graph.inputs, *graph.outputs)
    ]
    metadata = [dict(value.metadata_props) for value in (*graph.inputs, *graph.outputs)]
    model.functions.clear()
    for value in defaults:
        del graph.initializers[value.name or ""]
        value.const_value = None
    for value in graph.outputs:
        if value.producer() is not None:
            value.shape = None
    yield
    for value, declared, entries in zip((*graph.inputs, *graph.outputs), declarations, metadata, strict=True):
        value.name, value.type, value.shape, value.doc_string = declared
        value.metadata_props.update(entries)
    for value, tensor in defaults.items():
        value.const_value = tensor
        graph.register_initializer(value)
    model.functions.update(functions)


@contextlib.contextmanager
def _sizes_unnamed(graph: ir.Graph) -> Iterator[None]:
    """Hides symbolic sizes: onnxscript takes -1 for a size and equal names for equal sizes, but exporters do not."""
    values = (value for each in graphs(graph) for value in own_values(each) if not value.is_initializer())
    shapes = {value: value.shape for value in values if value.shape is not None}
    for value, shape in shapes.items():
        value.shape = ir.Shape([size if isinstance(size, int) and size >= 0 else None for size in shape])
    yield
    for value, shape in shapes.items():
        value.shape = shape


@contextlib.contextmanager
def _sequences_hidden(graph: ir.Graph) -> Iterator[None]:
    hidden = [node for node in nodes(graph) if is_standard(node, *_SEQUENCE_OPERATORS)]
    for node in hidden:
        node.domain = "hidden"
    yield
    for node in hidden:
        node.domain = ""
