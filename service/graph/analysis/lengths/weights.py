"""What the proof of padding needs to know of the weights that probes leave out."""

from copy import copy
from pathlib import Path

import numpy as np
import onnx

from service.core.tensors import Tensor, widened
from service.graph.files import Model


def weight_extremes(model: Model, weights_folder: Path) -> dict[str, Tensor]:
    """The least and the greatest number in each weight."""
    extremes = {}
    for weight in model.graph.initializer:
        if weight.data_type != onnx.TensorProto.STRING and all(weight.dims):
            # Reading from a file would leave the contents in the model.
            held = copy(weight) if weight.external_data else weight
            value = widened(onnx.numpy_helper.to_array(held, str(weights_folder)))
            extremes[weight.name] = np.array([value.min(), value.max()])
    return extremes
