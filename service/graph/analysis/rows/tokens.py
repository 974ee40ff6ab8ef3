"""Counts of words, as scikit-learn exports them. A tokenizer pads each text to the longest of its batch.

That width depends on the other rows, so tokens are never followed. A TfIdfVectorizer that cannot count the padding is
followed together with its tokenizer, as one operator from texts to counts.
"""

from collections.abc import Iterable, Mapping

import onnx

from service.graph.analysis.rows.observed import NotProven, Step
from service.graph.walk import attribute, label, operator, reads

COUNT_TOKENS = "ortserve.CountTokens"

_TOKENIZERS = ("com.microsoft.Tokenizer", "StringSplit")
# With `mark`, a Tokenizer puts these around each text, but not if the whole batch has no token.
_MARKS = (b"\x02", b"\x03")


def with_token_counts(nodes: list[onnx.NodeProto], outputs: Iterable[str]) -> list[onnx.NodeProto]:
    """Returns the sorted nodes with each such pair as one. Raises NotProven if the padding would be counted."""
    if not any(operator(node) in _TOKENIZERS for node in nodes):
        return nodes
    producers = {node.output[0]: node for node in nodes}
    wanted, found = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            tokenizer = _tokenizer_behind(node, producers) if operator(node) == "TfIdfVectorizer" else None
            found.append(node if tokenizer is None else _joined(tokenizer, node))
            wanted.update(reads(found[-1]))
    return found[::-1]


def counts_across_columns(step: Step) -> bool:
    """Whether an n-gram could span two texts of a row, between which the amount of padding varies."""
    return step.rank(0) > 1 and bool(step.attribute("max_gram_length") > 1)


def _tokenizer_behind(node: onnx.NodeProto, producers: Mapping[str, onnx.NodeProto]) -> onnx.NodeProto | None:
    source = producers.get(node.input[0])
    while source is not None and operator(source) in ("Identity", "Flatten") and attribute(source, "axis", 1) == 1:
        source = producers.get(source.input[0])
    return source if source is not None and operator(source) in _TOKENIZERS else None


def _joined(tokenizer: onnx.NodeProto, counter: onnx.NodeProto) -> onnx.NodeProto:
    vocabulary, padding = set(attribute(counter, "pool_strings", ())), attribute(tokenizer, "pad_value", b"")
    if padding in vocabulary:
        remedy = "give it a `pad_value` that is no token, with the edit `set_attribute`"
        raise NotProven(
            f"{label(tokenizer)} pads texts with a token that {label(counter)} counts",
            remedy if tokenizer.op_type == "Tokenizer" else None,
        )
    if attribute(tokenizer, "mark") and not vocabulary.isdisjoint(_MARKS):
        raise NotProven(f"{label(tokenizer)} marks an empty text only beside others, and {label(counter)} counts that")
    domain, _, kind = COUNT_TOKENS.partition(".")
    longest = attribute(counter, "max_gram_length")
    return onnx.helper.make_node(
        kind, tokenizer.input, counter.output, counter.name, domain=domain, max_gram_length=longest
    )
