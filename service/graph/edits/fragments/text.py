"""Reads a fragment: a whole model, a graph with no header, or bare nodes."""

import base64
import binascii
import re
from collections.abc import Callable, Mapping

import onnx

from service.core.errors import Invalid
from service.graph import files, weights
from service.graph.draft.operators import DEFAULT_VERSIONS
from service.graph.files import Model
from service.graph.walk import graphs, nested_nodes, reads
from service.schemas.edits import refused

_COMMENT = re.compile(r"^\s*#.*$", re.MULTILINE)
_GRAPH_HEAD = re.compile(r'("[^"]*"|\w+)\s*\(')


def parse_fragment(text: str, opsets: Mapping[str, int]) -> Model:
    """Parses ONNX text as a fragment. Text without a header gets the given opsets."""
    text = text.removeprefix("\ufeff")
    start = _COMMENT.sub("", text).lstrip()
    if not start:
        raise refused("the fragment is empty; write ONNX text such as `Z = Identity (Y)`")
    is_bare = not start.startswith("<") and not _GRAPH_HEAD.match(start)
    if not start.startswith("<"):
        imports = ", ".join(f'"{domain}" : {version}' for domain, version in {**DEFAULT_VERSIONS, **opsets}.items())
        text = f"<ir_version: 10, opset_import: [{imports}]> " + (f"g () => () {{ {text}\n}}" if is_bare else text)
    fragment = _checked(files.parse_text, text.encode())
    if is_bare:
        used = {name for node in fragment.graph.node for name in reads(node)}
        ends = (name for node in fragment.graph.node for name in node.output if name and name not in used)
        fragment.graph.output.extend(onnx.ValueInfoProto(name=name) for name in ends)
        if fragment.graph.node and not fragment.graph.output:
            raise refused(
                "the fragment reads every value that it defines; give its result a new name, and rename that afterwards"
            )
    return fragment


def decode_fragment(encoded: str, opsets: Mapping[str, int]) -> Model:
    try:
        content = base64.b64decode("".join(encoded.split()), validate=True)
    except (binascii.Error, ValueError):
        raise refused("the fragment's `base64` is not base64; encode the bytes of an .onnx file") from None
    if files.is_text(content):
        return parse_fragment(content.decode(errors="replace"), opsets)
    return _checked(files.parse_binary, content)


def free_names(graph: onnx.GraphProto) -> list[str]:
    """What the graph reads and does not define."""
    defined = {
        name
        for each in graphs(graph)
        for name in (
            *(value.name for value in each.input),
            *(tensor.name for tensor in each.initializer),
            *(sparse.values.name for sparse in each.sparse_initializer),
            *(name for node in each.node for name in node.output),
        )
    }
    used = [name for node in nested_nodes(graph.node) for name in node.input] + [value.name for value in graph.output]
    return [name for name in dict.fromkeys(used) if name and name not in defined]


def _checked(parse: Callable[[bytes, str], Model], content: bytes) -> Model:
    try:
        fragment = parse(content, "the fragment")
        has_files = bool(weights.locations(fragment))
    except Invalid as error:
        raise error.within(code="invalid_edit") from None
    if has_files:
        raise refused('the fragment has external weights; upload it as a model, and give it as {"ref": "NAME"}')
    return fragment
