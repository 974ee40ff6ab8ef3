"""Finds the nodes that give a NaN or an infinity."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from service.errors import quote
from service.graph.tracing import Node
from service.graph.watching import Watch
from service.lab.run.engine import Engine, Values
from service.lab.run.summaries import element, tensors_of
from service.runs import Failure
from service.tensors import Value

_EXPECTED = "finite floats"


def insane_floats(engine: Engine, values: Values, answer: Values) -> Iterator[Failure]:
    """In graph order, with a body's nodes before the node that holds it. `values` has the inputs too."""
    watches = engine.watching.watches if engine.watching else {}
    reported = set()
    for node in engine.graph.nodes:
        if node.name in watches:
            yield from _in_bodies(node, watches[node.name], values)
        for name in node.outputs:
            if bad := _first_bad(values.get(name)):
                reported.add(name)
                yield _failure(
                    node.name, name, *bad, f"the {node.op_type} node {quote(node.name)}", _cause(engine, node, values)
                )
    for name, value in answer.items():
        if name not in reported and (bad := _first_bad(value)):
            producer = next((node.name for node in engine.graph.nodes if name in node.outputs), None)
            cause = ", though not when its nodes run as they are written" if producer else ""
            yield _failure(producer, name, *bad, "the model", cause)


def _failure(node: str | None, output: str, position: list[int], found: Any, subject: str, cause: str) -> Failure:
    return Failure(
        assertion="sane_floats",
        message=f"{subject} gives {found} at {position} of {quote(output)}{cause}",
        expected=_EXPECTED,
        found=found,
        node=node,
        output=output,
        position=position,
    )


def _cause(engine: Engine, node: Node, values: Values) -> str:
    for name in node.reads:
        if bad := _first_bad(values[name] if name in values else engine.graph.weight(name)):
            return f"; its input {quote(name)} already holds {bad[1]}"
    return ""


def _in_bodies(owner: Node, watch: Watch, values: Values) -> Iterator[Failure]:
    # A model that is run row by row gives a vector for each row.
    codes = values[watch.vector].reshape(-1, len(watch.entries)).max(axis=0)
    for entry, code in zip(watch.entries, codes.tolist(), strict=True):
        if code:
            subject = f"inside {quote(owner.name)}, the {entry.op_type} node {quote(entry.node)}"
            yield _failure(entry.node, entry.output, [code - 1], "NaN or an infinity", subject, ", flattened")


def _first_bad(value: Value) -> tuple[list[int], Any] | None:
    for place, array in tensors_of(value):
        if array.dtype.kind in "fc" and not (finite := np.isfinite(array)).all():
            position = np.unravel_index(np.argmin(finite), array.shape)
            return [*place, *map(int, position)], element(array[position])
    return None
