"""Makes a model's random numbers repeatable."""

from onnx import helper

from service.graph.files import Model
from service.graph.traits import RANDOM_OPERATORS
from service.graph.walk import all_nodes, operator


def seed_random_nodes(model: Model) -> None:
    """Sets seeds in place. onnxruntime's default seed depends on a node's position, which a rewrite changes."""
    for node in all_nodes(model):
        if any(attribute.name == "seed" for attribute in node.attribute):
            continue
        if operator(node) in RANDOM_OPERATORS:
            node.attribute.append(helper.make_attribute("seed", 1.0))
        # Only a Dropout with a third input can be in training mode.
        elif operator(node) == "Dropout" and len(node.input) > 2:
            node.attribute.append(helper.make_attribute("seed", 1))
