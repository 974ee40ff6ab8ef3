"""Replaces a node by its definition in simpler operators, where the older opset cannot say the same in one node."""

import onnx
import onnx.parser
import onnx_ir as ir
from onnx.defs import OpSchema

from service.graph.draft.structure import drop_nodes, graphs, nodes, own_values
from service.graph.opsets.step import Step, formal
from service.graph.opsets.supported import schema_of

# ONNX defines these two only in words. Dividing by the rounded `u - 1` or `log u` cancels the error of `u` (Kahan).
# Each is a product with the input, since onnxruntime's Where drops the sign of a zero.
_OWN_DEFINITIONS = {
    "Log1p": """Log1p (input) => (output) {
        one = Constant <value = double {1}> ()
        x = Cast <to = 11> (input)
        u = Add (x, one)
        logarithm = Log (u)
        step = Sub (u, one)
        ratio = Div (logarithm, step)
        is_tiny = Equal (u, one)
        is_infinite = IsInf <detect_negative = 0> (x)
        is_itself = Or (is_tiny, is_infinite)
        factor = Where (is_itself, one, ratio)
        y = Mul (x, factor)
        output = CastLike (y, input)
    }""",
    "Expm1": """Expm1 (input) => (output) {
        one = Constant <value = double {1}> ()
        x = Cast <to = 11> (input)
        u = Exp (x)
        logarithm = Log (u)
        step = Sub (u, one)
        ratio = Div (step, logarithm)
        is_tiny = Equal (u, one)
        near = Where (is_tiny, one, ratio)
        far = Abs (step)
        size = Abs (x)
        is_far = Greater (size, one)
        factor = Where (is_far, far, near)
        minus_one = Neg (one)
        base = Clip (x, minus_one, one)
        y = Mul (base, factor)
        output = CastLike (y, input)
    }""",
}


def spell_out(step: Step) -> None:
    """Replaces the node by its definition. The outputs keep their names, and the first one's node gets the old name."""
    node = step.node
    step.require(not any(held.is_ref() for held in node.attributes.values()), "each call sets its own attributes")
    definition = ir.serde.deserialize_function(_definition(step))
    body, graph = definition.graph, node.graph
    assert graph is not None
    _bind_attributes(step, body)
    stem = next(value.name for value in node.outputs if value.name)
    for value in (value for each in graphs(body) for value in own_values(each)):
        value.name = step.fresh(f"{stem}_{value.name}")
    for index, parameter in enumerate(body.inputs):
        for user, position in list(parameter.uses()):
            user.replace_input_with(position, node.inputs[index] if index < len(node.inputs) else None)
    step.successors = nodes(body)
    for inner in step.successors:
        inner.name = step.fresh(inner.outputs[0].name or stem)
    results, moved = list(body.outputs), list(body)
    body.outputs.clear()
    body.remove(moved)
    graph.insert_before(node, moved)
    kept = [(old, new) for old, new in zip(node.outputs, results, strict=False) if old.name]
    for old, new in kept:
        new.name, new.type, new.shape = old.name, old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    if (heir := kept[0][1].producer()) is not None:
        heir.name = node.name
    drop_nodes(graph, [node])


def _definition(step: Step) -> onnx.FunctionProto:
    node = step.node
    if text := _OWN_DEFINITIONS.get(node.op_type):
        return onnx.parser.parse_function(f'<domain: "", opset_import: ["" : {step.old}]> {text}')
    schema = schema_of(node.op_type, step.old)
    assert schema is not None
    if schema.has_function:  # type: ignore[attr-defined]
        content = schema.get_function_with_opset_version(step.old)  # type: ignore[attr-defined]
    else:
        types = [_type(step, schema, index).SerializeToString() for index in range(len(node.inputs))]
        content = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            step.old, ir.serde.serialize_node(node).SerializeToString(), types
        )
    function = onnx.FunctionProto.FromString(content)
    step.require(function.node, "ONNX has no definition in other operators for these attributes, types and ranks")
    return function


def _type(step: Step, schema: OpSchema, index: int) -> onnx.TypeProto:
    if step.node.inputs[index] is None:
        return onnx.TypeProto()
    # After an operator that onnx does not know, the type may be known only from a weight that must share it.
    wanted = formal(schema.inputs, index).type_str
    alike = (value for at, value in enumerate(step.node.inputs) if formal(schema.inputs, at).type_str == wanted)
    if (dtype := next((value.dtype for value in alike if value is not None and value.dtype), None)) is None:
        raise step.obstacle("that takes the types of its inputs, which are not declared")
    shape = step.shape(index)
    sizes = None if shape is None else [size if isinstance(size, int) and size >= 0 else None for size in shape]
    return onnx.helper.make_tensor_type_proto(int(dtype), sizes)


def _bind_attributes(step: Step, body: ir.Graph) -> None:
    for inner in nodes(body):
        for name, held in list(inner.attributes.items()):
            if held.ref_attr_name is None:
                continue
            del inner.attributes[name]
            if (value := step.get(held.ref_attr_name)) is not None:
                inner.attributes[name] = ir.Attr(name, held.type, value)
