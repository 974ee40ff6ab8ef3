"""Walks a model once, bodies included, and turns it into its GPU copy."""

from collections import ChainMap
from collections.abc import Sequence
from itertools import count
from pathlib import Path

import onnx
from onnx import TensorProto

from service.graph import traits, walk
from service.graph.files import Model
from service.graph.gpu import facts
from service.graph.gpu.checks import Checks, lookups_of
from service.graph.gpu.facts import Fact, Source
from service.graph.gpu.inference import inferred
from service.graph.gpu.protection import Protection
from service.graph.opsets import supported
from service.graph.walk import operator
from service.schemas.gpu_copy import BAD_SHAPES, BAD_VALUES, CHECK_PREFIX, PLACEMENT_KEY, CopyRequest, GpuCopy

_CONVOLUTIONS = frozenset({"Conv", "ConvTranspose", "com.microsoft.FusedConv", "com.microsoft.NhwcConv"})
_PRODUCTS = frozenset(
    {"Conv", "ConvTranspose", "DeformConv", "MatMul", "Gemm", "Einsum", "Attention", "GRU", "LSTM", "RNN"}
)
_QUANTIZERS = frozenset({"QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"})
_ABSENT = Fact(Source.NOTHING)
# A sparse initializer.
_UNKNOWN = Fact(Source.VALUES)


def write_copy(model: Model, request: CopyRequest, weights_folder: Path, file: Path) -> GpuCopy:
    """Writes the GPU copy to `file`, and may modify `model`, which must load. External weights are not moved."""
    model = walk.inlined(model)
    result = GpuCopy(
        file=file,
        opset=supported.opset_of(model),
        earlier_opsets=supported.earlier_opsets(model),
        has_steady_cost=traits.has_steady_cost(model),
    )
    _Copier(model, request, weights_folder, result).rewrite()
    file.write_bytes(model.SerializeToString())
    return result


class _Copier:
    def __init__(self, model: Model, request: CopyRequest, weights_folder: Path, result: GpuCopy) -> None:
        self._model = model
        self._weights_folder = weights_folder
        self._result = result
        self._numbers = count()
        self._main = Checks(model.graph, self._numbers, result.opset)
        self._protection = Protection(request, result, self._main)
        # For each matrix product, whether it works on values that were rounded to 16 bits.
        self._products: list[bool] = []

    def rewrite(self) -> None:
        graph, settable = self._model.graph, traits.request_inputs(self._model)
        walk.sort_nodes(graph)
        inputs = {value.name: facts.of_input(value) for value in graph.input if value.name in settable}
        self._protection.limit_inputs(inputs)
        self._visit(self._main, inferred(self._model, self._weights_folder), ChainMap(), inputs, can_be_checked=True)
        self._add_flag(BAD_VALUES, self._main.counts)
        self._protection.keep_with_shapes(self._add_flag(BAD_SHAPES, self._protection.shape_counts))
        walk.sort_nodes(graph)
        self._result.multiplies_in_half = bool(self._products) and all(self._products)

    def _add_flag(self, name: str, counts: Sequence[str]) -> Sequence[onnx.NodeProto]:
        """Adds an output with the total of the counts, if there are any. Returns the added nodes."""
        graph = self._model.graph
        first = len(graph.node)
        if counts:
            self._main("Identity", self._main.total(counts), output=name)
            graph.output.append(_scalar(name))
            self._result.flags.append(name)
        return graph.node[first:]

    def _visit(
        self,
        checks: Checks,
        typed: onnx.GraphProto,
        outer: ChainMap[str, Fact],
        inputs: dict[str, Fact],
        can_be_checked: bool,
    ) -> None:
        """`typed` is the same graph with the types of its values."""
        graph, folder = checks.graph, self._weights_folder
        known = outer.new_child({each.name: facts.of_tensor(each, folder) for each in graph.initializer})
        for name, fact in inputs.items():
            default = known.maps[0].get(name)
            known[name] = fact if default is None else facts.with_default(fact, default)
        types = {value.name: value.type for value in (*typed.output, *typed.value_info)}
        for node, twin in zip(list(graph.node), typed.node, strict=True):
            self._tidy(node)
            if any(walk.bodies(node)):
                read = [known[name] for name in walk.reads(node) if name in known]
                self._visit_bodies(checks, node, twin, known, can_be_checked)
            else:
                read = [known.get(name, _UNKNOWN) if name else _ABSENT for name in node.input]
                if operator(node) != "Constant":
                    given = list(facts.of_outputs(node, read, types, folder).values())
                    self._note(node, read, given)
                    read = self._protect(checks, node, read, given, can_be_checked)
            known.update(facts.of_outputs(node, read, types, folder))

    def _protect(
        self, checks: Checks, node: onnx.NodeProto, read: list[Fact], given: list[Fact], can_be_checked: bool
    ) -> list[Fact]:
        """Protects one node, and returns what is known of its inputs afterwards."""
        self._protection.widen(checks, node, read, given)
        must_stay = self._protection.must_stay_on_cpu(node, read, given)
        if not can_be_checked and (must_stay or lookups_of(node)):
            self._result.unchecked = self._result.unchecked or walk.label(node)
        elif must_stay:
            self._protection.pin([node])
        else:
            return self._protection.check(checks, node, read, given)
        return read

    def _visit_bodies(
        self,
        checks: Checks,
        node: onnx.NodeProto,
        twin: onnx.NodeProto,
        known: ChainMap[str, Fact],
        can_be_checked: bool,
    ) -> None:
        """Protects the bodies, and passes their error counts out through one more output of the node."""
        # Other bodies cannot gain an output, and lose their nodes' placement when onnxruntime expands them.
        gives_outputs = operator(node) in ("If", "Loop") or (operator(node) == "Scan" and self._result.opset > 8)
        inner = [Checks(body, self._numbers, self._result.opset) for body in walk.bodies(node)]
        for each, typed in zip(inner, walk.bodies(twin), strict=True):
            inputs = {value.name: facts.of_body_input(value) for value in typed.input}
            self._visit(each, typed, known, inputs, can_be_checked and gives_outputs)
        if not any(each.counts for each in inner):
            return
        if not gives_outputs:
            self._result.unchecked = self._result.unchecked or walk.label(node)
            return
        for each in inner:
            each.graph.output.append(_scalar(each("Identity", each.total(each.counts))))
        for held in node.attribute:
            if held.name in ("scan_output_axes", "scan_output_directions"):
                held.ints.append(0)
        node.output.append(checks.name())
        checks.counts.append(checks("ReduceSum", node.output[-1], keepdims=0))

    def _note(self, node: onnx.NodeProto, read: list[Fact], given: list[Fact]) -> None:
        result, kind = self._result, operator(node)
        if all(fact.source is not Source.VALUES for fact in given):
            result.shape_nodes.add(node.name)
            return
        result.has_convolutions |= kind in _CONVOLUTIONS
        # An operator outside the standard may hide a product.
        if kind in _PRODUCTS or kind != node.op_type:
            self._products.append(any(fact.was_half for fact in read))
        if node.op_type in _QUANTIZERS and read[0].is_rounded and result.quantizer is None:
            result.quantizer = node.op_type

    def _tidy(self, node: onnx.NodeProto) -> None:
        # Sessions report nodes by name, but a model's names may be missing, or repeated between its bodies.
        while not node.name or node.name in self._result.own_nodes or node.name.startswith(CHECK_PREFIX):
            node.name = f"{node.op_type}_{next(self._numbers)}"
        self._result.own_nodes.add(node.name)
        # The model's own placement would override ours.
        for index in reversed(range(len(node.metadata_props))):
            if node.metadata_props[index].key == PLACEMENT_KEY:
                del node.metadata_props[index]
        # Some kernels crash on a last input that is left out by an empty name. A Loop must keep its first two.
        while node.input and not node.input[-1] and node.op_type != "Loop":
            del node.input[-1]


def _scalar(name: str) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, TensorProto.FLOAT, [])
