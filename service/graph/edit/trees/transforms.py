"""The post-transforms, on float32 scores, by onnxruntime's formulas."""

import numpy as np
import onnx_ir as ir

from service.graph.edit.trees.writer import Writer

# SOFTMAX_ZERO takes a score up to this size for zero.
_NEARLY_ZERO = np.float32(1e-7)
# The constant of Winitzki's approximation to the inverse error function.
_WINITZKI = np.float32(0.147)


def transformed(write: Writer, scores: ir.Value, transform: str) -> ir.Value:
    match transform:
        case "LOGISTIC":
            return write("Sigmoid", scores)
        case "SOFTMAX":
            return write("Softmax", scores, axis=1)
        case "SOFTMAX_ZERO":
            return _softmax_of_nonzero(write, scores)
        case "PROBIT":
            return _probit(write, scores)
    return scores


def _softmax_of_nonzero(write: Writer, scores: ir.Value) -> ir.Value:
    largest = write.reduce("ReduceMax", scores, 1, keepdims=True)
    counts = write("Greater", write("Abs", scores), _NEARLY_ZERO)
    powers = write("Where", counts, write("Exp", write("Sub", scores, largest)), np.float32(0))
    remnants = write("Mul", scores, write("Exp", write("Neg", largest)))
    return write("Div", write("Where", counts, powers, remnants), write.reduce("ReduceSum", powers, 1, keepdims=True))


def _probit(write: Writer, scores: ir.Value) -> ir.Value:
    """The approximation is off by up to 1e-2, so the true function would not give the original's answers."""
    one, two = np.float32(1), np.float32(2)
    centered = write("Sub", write("Mul", scores, two), one)
    log = write("Log", write("Mul", write("Sub", one, centered), write("Add", one, centered)))
    middle = write("Add", write("Mul", log, one / two), two / (np.float32(np.pi) * _WINITZKI))
    root = write("Sqrt", write("Sub", write("Mul", middle, middle), write("Mul", log, one / _WINITZKI)))
    # A root that is rounded down must not make the difference negative.
    size = write("Sqrt", write("Abs", write("Sub", root, middle)))
    factor = write("Where", write("Less", centered, np.float32(0)), -np.sqrt(two), np.sqrt(two))
    return write("Mul", size, factor)
