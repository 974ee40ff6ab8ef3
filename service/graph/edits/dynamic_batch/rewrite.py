"""Finds the nodes that have the batch size baked in, and changes them."""

from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir

from service.graph.analysis.rows.axes import OPEN_END, RULES
from service.graph.analysis.rows.counts import slices
from service.graph.analysis.rows.flow import Layout
from service.graph.analysis.rows.observed import NotProven, Step
from service.graph.draft.draft import Draft
from service.graph.draft.splicing import fixed_array
from service.graph.draft.structure import drop_unneeded
from service.graph.edits.dynamic_batch import hidden, moves
from service.graph.edits.dynamic_batch.choice import Layouts
from service.graph.edits.dynamic_batch.flat import Link
from service.graph.edits.dynamic_batch.survey import CONTROLS, HIDDEN, MEASURES, RESHAPES, Survey
from service.graph.edits.dynamic_batch.targets import Site, needs_new_target
from service.graph.edits.dynamic_batch.writer import Writer, given
from service.graph.walk import label, operator
from service.schemas.edits import refused

# Besides the elementwise operators, these also broadcast an axis of size 1.
_STRETCHING = ("MatMul", "MatMulInteger", "QLinearMatMul", "Gemm", "Einsum", "Attention")


class InsideFunction(Exception):
    """A node that must change belongs to a model-local function, whose calls may need different changes."""


class Rewriter:
    def __init__(self, draft: Draft, survey: Survey, layouts: Layouts) -> None:
        self._draft = draft
        self._survey = survey
        self._layouts = layouts
        self._writer = Writer(draft, next(iter(survey.carriers)), survey.batch)

    def rewrite(self) -> None:
        """Rewrites the draft. A constant output that is now repeated for each row is added to the layouts."""
        for node in self._survey.flat.nodes:
            if operator(node) not in CONTROLS and not self._layouts.keys().isdisjoint(node.input):
                self._rewrite_node(self._survey.step(node, next(at for at, name in enumerate(node.output) if name)))
        for link in self._survey.flat.links:
            if link.target in self._layouts and link.source not in self._layouts:
                self._repeat_linked(link)
        self._repeat_fixed_outputs()
        drop_unneeded(self._draft.graph)

    def _rewrite_node(self, step: Step) -> None:
        kind, source = step.operator, self._layouts.get(step.node.input[0])
        result = self._layouts.get(step.node.output[step.output])
        if source is not None and kind in MEASURES:
            self._site(step, source).measure_original_batch()
        elif result is None:
            return
        elif source is None:
            self._align_inputs(step, result)
        elif kind == "Reshape":
            if needs_new_target(step, source, result):
                self._site(step, source).rewrite_reshape(result)
        elif kind in RESHAPES or moves.picks_the_only_row(step, source):
            if moves.unaided_axis(step, source) != result.axis:
                self._site(step, source).rewrite_reshape(result)
        elif source == HIDDEN:
            self._align_inputs(step, result)
        elif kind == "Expand":
            target = step.operand(1)
            if step.output_rank - result.axis <= target.size and target[result.axis - step.output_rank] != 1:
                self._site(step, source).rewrite_expand(result)
        elif kind == "Resize" and step.has(3) and step.shape(3) == (step.rank(0),):
            self._site(step, source).rewrite_resize()
        elif moves.slices_all_rows(step, source):
            if slices(step)[source.axis].stop < OPEN_END:
                self._site(step, source).rewrite_slice()
        elif moves.indexes_own_rows(step, source, self._survey.batch):
            site = self._site(step, source)
            (site.rewrite_gather if kind == "Gather" else site.rewrite_gather_nd)()
        else:
            self._align_inputs(step, result)

    def _align_inputs(self, step: Step, result: Layout) -> None:
        if hidden.broadcasts(step):
            for index, name in enumerate(step.node.input):
                if self._layouts.get(name) == HIDDEN and step.rank(index) < step.output_rank:
                    hidden.line_up(step, self._node(step.node), self._writer, index, result)
        elif result == HIDDEN and hidden.names_axes(step):
            hidden.skip_first_axis(step, self._node(step.node), self._writer)
        for index, layout in self._fixed_inputs_with_rows(step, result):
            node = self._node(step.node)
            node.replace_input_with(
                index, self._repeated(step.node, given(node, index), step.node.input[index], layout)
            )

    def _fixed_inputs_with_rows(self, step: Step, result: Layout) -> Iterator[tuple[int, Layout]]:
        """Yields the constant inputs with an axis that lines up with the batch, such as class tokens and masks."""
        rule = RULES.get(step.operator)
        stretches = hidden.broadcasts(step) or step.operator in _STRETCHING
        for index, name in enumerate(step.node.input):
            if rule is None or not name or name in self._layouts:
                continue
            if result == HIDDEN:
                if step.operator == "Concat":
                    yield index, HIDDEN
                continue
            for axis, size in enumerate(step.shape(index)):
                is_aligned = size == step.output_shape[result.axis] and rule(step, index, axis) == result.axis
                if is_aligned and (size > 1 or not stretches):
                    yield index, Layout(axis, result.inner)

    def _repeat_linked(self, link: Link) -> None:
        node, layout = self._node(link.node), self._layouts[link.target]
        if link.body is None:
            value = given(node, link.index)
            node.replace_input_with(link.index, self._repeated(link.node, value, link.source, layout))
        else:
            self._writer.place = body = node.attributes[link.body].as_graph()
            old = body.outputs[link.index]
            body.outputs[link.index] = repeated = self._repeated(link.node, old, link.source, layout)
            repeated.type = old.type

    def _repeat_fixed_outputs(self) -> None:
        survey, self._writer.place = self._survey, self._draft.graph
        for at, value in enumerate(list(self._draft.graph.outputs)):
            name = value.name or ""
            if name in self._layouts or value.is_graph_input():
                continue
            try:
                shape = survey.shape(name)
            except NotProven:
                continue
            # Only a size of 1, or one that was measured, shows that a fixed value's first axis is the batch.
            if len(shape) > 1 and shape[0] == survey.batch and (survey.batch == 1 or name in survey.follows_inputs):
                self._draft.graph.outputs[at] = repeated = self._writer.repeated(value, shape, Layout(0))
                value.name = self._draft.names.fresh(f"{name}_once")
                repeated.name, repeated.type = name, value.type
                self._layouts[name] = Layout(0)

    def _repeated(self, reader: onnx.NodeProto, value: ir.Value, name: str, layout: Layout) -> ir.Value:
        batch, contents = self._survey.batch, self._survey.runs[0].contents[1].get(name)
        if batch > 1 and (contents is not None or (contents := fixed_array(value)) is not None):
            first, *others = (layout.take_row(contents, row, batch) for row in range(batch))
            if not all(np.array_equal(first, other) for other in others):
                raise refused(
                    f"{label(reader)} gives each of the {batch} rows its own constant; "
                    "export the model again with a free batch axis"
                )
        return self._writer.repeated(value, self._survey.shape(name), layout)

    def _site(self, step: Step, source: Layout) -> Site:
        return Site(self._survey, self._writer, step, self._node(step.node), source)

    def _node(self, surveyed: onnx.NodeProto) -> ir.Node:
        """Returns the draft's matching node, and points the writer at its graph."""
        if not self._draft.names.has_node(surveyed.name):
            raise InsideFunction
        node = self._draft.names.node(surveyed.name)
        assert node.graph is not None
        self._writer.place = node.graph
        return node
