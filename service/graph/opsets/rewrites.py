"""The changes between opsets that take more than moving an attribute."""

import math

import numpy as np
import onnx_ir as ir

from service.graph.draft.splicing import fixed_tensor, operand, set_operand
from service.graph.opsets.definitions import spell_out
from service.graph.opsets.step import Step

_ONLY_ENLARGES = "only_enlarges"
_NOTHING = np.zeros(0, np.float32)


def softmax_to_13(step: Step) -> None:
    """Before opset 13, a softmax runs over its axis and all later axes together."""
    axis = step.get("axis")
    if not _ends_the_shape(step, axis):
        shape = step.add("Shape", step.node.inputs[0])
        step.wrap_input(0, "Flatten", axis=axis)
        step.wrap_output("Reshape", shape)
        axis = 1
    step.put("axis", axis)


def softmax_to_12(step: Step) -> None:
    axis = step.get("axis")
    if not _ends_the_shape(step, axis):
        swap = list(range(step.rank()))
        swap[axis], swap[-1] = swap[-1], swap[axis]
        step.wrap_input(0, "Transpose", perm=swap)
        step.wrap_output("Transpose", perm=swap)
        axis = len(swap) - 1
    step.put("axis", axis)


def _ends_the_shape(step: Step, axis: int) -> bool:
    shape = step.shape()
    return axis == -1 or (shape is not None and all(size == 1 for size in shape[axis:][1:]))


def upsample_to_resize(step: Step) -> None:
    step.node.op_type = "Resize"
    step.node.meta[_ONLY_ENLARGES] = True


def resize_to_11(step: Step) -> None:
    if step.get("mode") == "nearest":
        # onnxruntime's older kernel rounds down on an axis that grows, and up on one that shrinks.
        scales = step.peek(1)
        grows = step.node.meta.get(_ONLY_ENLARGES) or (scales is not None and (scales >= 1).all())
        shrinks = scales is not None and (scales <= 1).all()
        step.require(grows or shrinks, "its scales must be constants that all enlarge or all shrink")
        step.put("nearest_mode", "floor" if grows else "ceil")
    step.put("coordinate_transformation_mode", "asymmetric")
    set_operand(step.node, 2, step.node.inputs[1])
    step.put_input(1, "roi", _NOTHING)


def resize_to_13(step: Step) -> None:
    for index, name in ((1, "roi"), (2, "scales")):
        if (array := step.peek(index)) is not None and array.size == 0:
            step.take_input(index, name)


def resize_to_12(step: Step) -> None:
    for index, name in ((1, "roi"), (2, "scales")):
        if operand(step.node, index) is None:
            step.put_input(index, name, _NOTHING)


def split_to_18(step: Step) -> None:
    if operand(step.node, 1) is None:
        step.put("num_outputs", len(step.node.outputs))


def split_to_17(step: Step) -> None:
    """Writes out the sizes of an uneven split, which `num_outputs` allows only from opset 18 on."""
    if (parts := step.take("num_outputs")) is None:
        return
    size = None if (shape := step.shape()) is None else shape[step.get("axis")]
    if not isinstance(size, int):
        raise step.obstacle("that takes the size of the axis, which is not fixed")
    if size % parts:
        most = size // parts + 1
        step.put_input(1, "split", np.array([*[most] * (parts - 1), size - most * (parts - 1)], np.int64))


def shape_to_14(step: Step) -> None:
    start, end = step.take("start"), step.take("end")
    if start or end is not None:
        bounds = {"starts": start, "ends": np.iinfo(np.int64).max if end is None else end}
        step.wrap_output("Slice", *(step.add.constant([bound], np.int64, name) for name, bound in bounds.items()))


def constant_to_11(step: Step) -> None:
    tensor = fixed_tensor(step.node.outputs[0])
    step.require(tensor is not None or "value" in step.node.attributes, "each call sets its own value")
    if "value" not in step.node.attributes:
        step.node.attributes.clear()
        step.put("value", tensor)


def gemm_to_10(step: Step) -> None:
    if operand(step.node, 2) is None:
        step.put_input(2, "bias", np.zeros(1, step.dtype()))


def hamming_to_28(step: Step) -> None:
    """Before opset 29 its coefficients are fixed, and are not the later defaults."""
    if np.allclose([step.get("alpha"), step.get("beta")], [25 / 46, 21 / 46], rtol=0, atol=1e-7):
        step.take("alpha")
        step.take("beta")
    else:
        spell_out(step)


def mod_to_27(step: Step) -> None:
    step.require(step.get("fmod") or step.dtype().kind in "iu", "floats need fmod=1 before opset 28")


def drop_idle_noop(step: Step) -> None:
    if "axes" in step.node.attributes:
        step.node.attributes.pop("noop_with_empty_axes", None)


def count_axes_forward(step: Step) -> None:
    """Makes negative axes positive, for an opset that does not allow them."""
    for name in ("axis", "axes"):
        if name in step.node.attributes and (axes := np.array(step.get(name))).min(initial=0) < 0:
            rank = step.rank() + (axes.size if step.node.op_type == "Unsqueeze" else 0)
            step.put(name, (axes % rank).tolist())


def broadcast_from_axis(step: Step) -> None:
    """Before opset 7 the second input may line up with any axis of the first."""
    axis, broadcasts = step.take("axis"), step.take("broadcast")
    if broadcasts and axis is not None and (behind := range(step.rank(1), step.rank() - axis % step.rank())):
        step.wrap_input(1, "Unsqueeze", axes=list(behind))


def require_one_slope(step: Step) -> None:
    step.require(_holds_one_number(step.shape(1)), "its slopes are by channel before opset 7")


def require_one_scale(step: Step) -> None:
    step.require(_holds_one_number(step.shape(1)), "it has one scale for the whole tensor before opset 13")


def _holds_one_number(shape: ir.Shape | None) -> bool:
    return shape is not None and all(size == 1 for size in shape)


def require_ordered_bounds(step: Step) -> None:
    low, high = (step.node.attributes.get_float(name) for name in ("min", "max"))
    step.require(low is None or high is None or low <= high, "`min` cannot lie above `max` before opset 11")


def require_windows_inside(step: Step) -> None:
    """onnxruntime never pools a window that starts past the input, but before opset 22 ONNX's shapes count it."""
    if not step.get("ceil_mode") or (shape := step.shape()) is None or step.get("auto_pad").startswith("SAME"):
        return
    axes = len(kernel := step.get("kernel_shape"))
    strides, dilations = (step.get(name) or [1] * axes for name in ("strides", "dilations"))
    pads = step.get("pads") or [0] * 2 * axes
    for axis, size in enumerate(shape[2:]):
        if isinstance(size, int) and size >= 0:
            end = pads[axis] + size
            slack = end + pads[axes + axis] - (kernel[axis] - 1) * dilations[axis] - 1
            last_start = math.ceil(slack / strides[axis]) * strides[axis]
            step.require(last_start < end, "its last window starts past the input, and counts only before opset 22")


def require_alike_branches(step: Step) -> None:
    """Before opset 11, onnxruntime assumes that both branches give the same sizes."""
    first, second = ([value.shape for value in step.get(name).outputs] for name in ("then_branch", "else_branch"))
    step.require(first == second, "its branches must be known to give the same shapes before opset 11")


def multiplies_float_matrices(step: Step) -> bool:
    """onnxruntime's Gemm has no kernel for integers, and takes a vector for a matrix of one row."""
    return (shape := step.shape()) is not None and shape.rank() == 2 and step.dtype().kind not in "iu"


def attends_as_in_27(step: Step) -> bool:
    return not step.get("v_num_heads") and not any(value.name for value in step.node.outputs[2:])


def require_image(step: Step) -> None:
    step.require((shape := step.shape()) is None or shape.rank() == 4, "it takes only images before opset 20")


def require_inference(step: Step) -> None:
    step.require(not step.take_input(2, "training_mode"), "it cannot train before opset 12")


def require_unit_steps(step: Step) -> None:
    steps = step.take_input(4, "steps")
    step.require(steps is None or (steps == 1).all(), "it has no steps before opset 10")


def require_equal_shapes(step: Step) -> None:
    shapes = [step.shape(index) for index in range(len(step.node.inputs))]
    is_equal = all(shape is not None and shape == shapes[0] for shape in shapes[1:])
    step.require(is_equal, "its inputs must have one shape before opset 8")
