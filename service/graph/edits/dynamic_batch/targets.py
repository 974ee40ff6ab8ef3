"""Rewrites the shapes that nodes are given, and the shapes that they measure."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from service.graph.analysis.rows.axes import OPEN_END
from service.graph.analysis.rows.counts import slices
from service.graph.analysis.rows.flow import Layout
from service.graph.analysis.rows.observed import Step
from service.graph.draft.splicing import set_operand
from service.graph.edits.dynamic_batch.survey import HIDDEN, Survey
from service.graph.edits.dynamic_batch.writer import Size, Writer, given


def needs_new_target(step: Step, source: Layout, result: Layout) -> bool:
    """Whether a Reshape's target must change, because no 0 or -1 in it stands for the batch already."""
    if HIDDEN in (source, result):
        return True
    target = step.operand(1).tolist()
    copies_rows = source.axis < len(target) and target[source.axis] == 0
    return not (source.axis == result.axis if copies_rows else target[result.axis] == -1)


@dataclass
class Site:
    """A node whose first input holds rows. Its other inputs are still what they were for the original batch."""

    survey: Survey
    writer: Writer
    step: Step
    node: ir.Node
    source: Layout

    def rewrite_reshape(self, result: Layout) -> None:
        step = self.step
        if step.operator == "Reshape" and step.node.output[0] in self.survey.unsteady:
            sizes = self._written_target(result)
        else:
            sizes = self._observed_target()
        if result == HIDDEN:
            sizes.insert(0, 1)
        axis = max(result.axis, 0)
        if -1 not in sizes:
            sizes[axis] = -1
        elif sizes[axis] != -1:
            is_copied = axis == max(self.source.axis, 0) and sizes[axis] == self._source_size() == self.survey.batch
            sizes[axis] = 0 if is_copied else self.writer.grown(sizes[axis])
        self.node.op_type = "Reshape"
        self.node.attributes.clear()
        set_operand(self.node, 1, self.writer.vector(sizes))

    def rewrite_expand(self, result: Layout) -> None:
        self._replace_entry(1, result.axis - self.step.output_rank, 1)

    def rewrite_resize(self) -> None:
        self._replace_entry(3, 0, self.writer.size(given(self.node, 0), 0))

    def rewrite_slice(self) -> None:
        position = list(slices(self.step)).index(self.source.axis)
        if self.step.has(2):
            self._replace_entry(2, position, OPEN_END)
        else:
            ends = [OPEN_END if at == position else end for at, end in enumerate(self.step.attribute("ends"))]
            self.node.attributes.add(ir.AttrInt64s("ends", ends))

    def rewrite_gather(self) -> None:
        """Reshapes the data to have a batch axis, and applies the first row's indices to every row."""
        writer, step = self.writer, self.step
        data, indices = given(self.node, 0), given(self.node, 1)
        rest = [self._original_size(axis) for axis in range(1, step.rank(0))]
        self.node.replace_input_with(0, writer("Reshape", data, writer.vector([writer.rows(), -1, *rest])))
        self.node.replace_input_with(1, writer.with_axes("Squeeze", writer.entry(indices, 0), [0]))
        self.node.attributes.add(ir.AttrInt64("axis", 1))

    def rewrite_gather_nd(self) -> None:
        """Removes the row number from each index, and sets `batch_dims` so that the operator pairs the rows."""
        shape = self.step.shape(1)
        rest = self.writer("Gather", given(self.node, 1), self.writer.vector(range(1, shape[-1])), axis=-1)
        self.node.replace_input_with(1, self.writer.repeated(rest, shape, Layout(0)))
        self.node.attributes.add(ir.AttrInt64("batch_dims", 1))

    def measure_original_batch(self) -> None:
        """Makes a Shape or Size give what it always gave, so that all that is computed from it stays as it was."""
        step, writer = self.step, self.writer
        axes = range(step.rank(0))[step.attribute("start", 0) : step.attribute("end")]
        measured = writer.vector([self._original_size(axis) for axis in axes])
        self.node.attributes.clear()
        if step.operator == "Size":
            self.node.attributes.add(ir.AttrInt64("keepdims", 0))
        self.node.op_type = "ReduceProd" if step.operator == "Size" else "Identity"
        self.node.replace_input_with(0, measured)

    def _source_size(self) -> int | None:
        return 1 if self.source == HIDDEN else self.survey.steady_size(self.step.node.input[0], self.source.axis)

    def _original_size(self, axis: int) -> Size:
        holds_rows = axis == self.source.axis
        if self.step.node.input[0] not in self.survey.unsteady or (
            holds_rows and self._source_size() == self.survey.batch
        ):
            return self.step.shape(0)[axis]
        size = self.writer.size(given(self.node, 0), axis + (self.source == HIDDEN))
        return self.writer.shrunk(size) if holds_rows else size

    def _entries(self, index: int) -> list[Size]:
        """Splits a shape input into entries, keeping computed ones computed. A Reshape's -1 and 0 are constants."""
        numbers: list[Size] = [int(number) for number in self.step.operand(index).ravel()]
        name, vector = self.step.node.input[index], given(self.node, index)
        if name not in self.survey.unsteady:
            return numbers
        parts, joiner = self.survey.parts.get(name, []), vector.producer()
        for at, number in enumerate(numbers):
            if number in (0, -1) and self.step.operator == "Reshape":
                continue
            if joiner is None or joiner.op_type != "Concat" or len(parts) != len(numbers):
                numbers[at] = self.writer.entry(vector, at)
            elif parts[at] in self.survey.unsteady:
                numbers[at] = given(joiner, at)
        return numbers

    def _replace_entry(self, index: int, position: int, size: Size) -> None:
        sizes = self._entries(index)
        sizes[position] = size
        vector = self.writer.vector(sizes)
        if self.step.operand(index).dtype == np.int32:
            vector = self.writer("Cast", vector, to=int(ir.DataType.INT32))
        self.node.replace_input_with(index, vector)

    def _written_target(self, result: Layout) -> list[Size]:
        sizes = self._entries(1)
        shifts = (self.source == HIDDEN) != (result == HIDDEN)
        for axis, size in enumerate(sizes):
            if size == 0 and (shifts or axis in (self.source.axis, result.axis)):
                sizes[axis] = self._original_size(axis)
        return sizes

    def _observed_target(self) -> list[Size]:
        """Derives a target shape from the runs. A size that varies is a matching size of the input, or else -1."""
        survey, source, result = self.survey, self.step.node.input[0], self.step.node.output[0]
        unused = list(range(self.step.rank(0)))
        sizes: list[Size] = []
        for axis in range(self.step.output_rank):
            if (steady := survey.steady_size(result, axis)) is not None:
                sizes.append(steady)
            elif same := [each for each in unused if survey.sizes(source, each) == survey.sizes(result, axis)]:
                unused.remove(same[0])
                sizes.append(self._original_size(same[0]))
            else:
                sizes.append(-1)
        return sizes
