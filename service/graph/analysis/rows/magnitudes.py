"""Finds where the magnitude of a request's numbers affects a graph's rounding."""

from collections.abc import Container, Iterable

import onnx

from service.graph.analysis.bodies.steering import Steering
from service.graph.files import Model
from service.graph.traits import has_loop
from service.graph.walk import needed_nodes, operator, reads

# These take sums of their input and squash them in one node, where no probe could see the sums.
_SQUASHING = frozenset(
    f"ai.onnx.ml.{name}" for name in ("LinearClassifier", "LinearRegressor", "SVMClassifier", "SVMRegressor")
)
_SQUASHING_ATTRIBUTES = ("post_transform", "prob_a", "prob_b")
# The inputs whose numbers only pick something, by operator. None is all of them.
_PICKING: dict[str, Container[int] | None] = {
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "ai.onnx.ml.ArrayFeatureExtractor"), (1,)),
    **dict.fromkeys(("Shape", "Size", "OneHot", "Equal", "TfIdfVectorizer"), None),
    **dict.fromkeys((f"ai.onnx.ml.{name}" for name in ("OneHotEncoder", "LabelEncoder", "CategoryMapper")), None),
    "com.microsoft.EmbedLayerNormalization": (0, 1, 7, 8),
    "com.microsoft.GatherBlockQuantized": (1,),
}


def with_raw_scores(model: Model) -> tuple[bytes, dict[str, str]]:
    """Returns serialized nodes that give the scores before squashing, and the original value for each of those."""
    addition, originals = Model(), dict[str, str]()
    for node in needed_nodes(model.graph):
        if operator(node) in _SQUASHING:
            twin = addition.graph.node.add(op_type=node.op_type, domain=node.domain, input=node.input)
            twin.attribute.extend(each for each in node.attribute if each.name not in _SQUASHING_ATTRIBUTES)
            twin.output.extend(f"ortserve.raw.{len(originals)}.{position}" for position in range(len(node.output)))
            addition.graph.output.append(onnx.ValueInfoProto(name=twin.output[-1]))
            originals[twin.output[-1]] = node.output[-1]
    return addition.SerializeToString(), originals


def quantities(model: Model, inputs: Iterable[str], floats: Container[str]) -> list[str]:
    """Returns the inputs whose numbers go into float arithmetic, unlike token ids and categories."""
    sources = {name: {name} for name in inputs}
    found = {name for name in sources if name in floats}
    for node in needed_nodes(model.graph):
        picking = _PICKING.get(operator(node), ())
        if picking is None:
            continue
        skipped = {name for index, name in enumerate(node.input) if index in picking}
        used = set[str]().union(*(sources.get(name, ()) for name in reads(node) if name not in skipped))
        for name in node.output:
            sources[name] = used
            if name in floats:
                found |= used
    # Probes with a large trip count would not end. `merging` limits those inputs instead.
    found -= Steering(model).of_trip_counts() if has_loop(model) else set()
    return [name for name in inputs if name in found]


def last_to_grow(model: Model, growing: Container[str]) -> set[str]:
    """Of the values that grow with the inputs, those that are outputs or go into a result that does not grow."""
    found = {output.name for output in model.graph.output if output.name in growing}
    for node in needed_nodes(model.graph):
        if operator(node) not in ("Shape", "Size") and not all(name in growing for name in node.output if name):
            found.update(name for name in reads(node) if name in growing)
    return found
