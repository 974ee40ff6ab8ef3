"""Moves one request's tensors through the steps that its outputs need."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Coroutine, Mapping
from typing import NamedTuple

from service.core.names import Ref
from service.core.tensors import Feeds, Signature
from service.models.ensemble.graph import Graph, Step
from service.models.ensemble.ports import Member, Port, own_port

# The ensemble's own inputs and outputs count as those of a step with this number.
_OUTSIDE = 0


class _Edge(NamedTuple):
    output: str
    # The number of the step that reads it, and that model's name for it.
    reader: int
    input: str
    # The reader's port, if only one of the two has a batch axis.
    adapter: Port | None


class Flow:
    """It is made once for a choice of outputs, from an ensemble that has passed its check. It holds no version."""

    def __init__(
        self, graph: Graph, signature: Signature, members: Mapping[Ref, Member], outputs: tuple[str, ...]
    ) -> None:
        config = graph.triton_config
        self.steps = {step.number: step for step in graph.needed_for(outputs)}
        # By the number of the step that writes.
        self._edges = defaultdict[int, list[_Edge]](list)
        # How many tensors each step waits for.
        self._awaited = {number: len(step.inputs) for number, step in self.steps.items()}

        def connect(tensor: str, reader: int, name: str, port: Port) -> None:
            writer, output, is_batched = _OUTSIDE, tensor, bool(config.is_batched)
            if tensor in graph.writers:
                step, output = graph.writers[tensor]
                writer, is_batched = step.number, members[step.ref].output(output).is_batched
            self._edges[writer].append(_Edge(output, reader, name, None if is_batched == port.is_batched else port))

        for step in self.steps.values():
            for name, tensor in step.inputs.items():
                connect(tensor, step.number, name, members[step.ref].input(name))
        for name in outputs:
            connect(name, _OUTSIDE, name, own_port(signature.output_by_name[name], config))
        self.changes_batch_axis = any(edge.adapter for edges in self._edges.values() for edge in edges)

    async def run(self, feeds: Feeds, run_step: Callable[[Step, Feeds], Coroutine[None, None, Feeds]]) -> Feeds:
        """Starts each step once its inputs are there. A tensor that was not sent or not produced is left out."""
        awaited = self._awaited.copy()
        inputs: dict[int, Feeds] = defaultdict(dict)
        ready: list[int] = []

        def pass_on(writer: int, values: Feeds) -> None:
            for output, reader, name, adapter in self._edges[writer]:
                if (array := values.get(output)) is not None:
                    inputs[reader][name] = adapter.adapted(array) if adapter else array
                if reader != _OUTSIDE:
                    awaited[reader] -= 1
                    if not awaited[reader]:
                        ready.append(reader)

        pass_on(_OUTSIDE, feeds)
        running: dict[asyncio.Task[Feeds], int] = {}
        try:
            while ready or running:
                if len(ready) == 1 and not running:
                    # A task would cost more than a quick step.
                    number = ready.pop()
                    pass_on(number, await run_step(self.steps[number], inputs.pop(number, {})))
                    continue
                for number in ready:
                    running[asyncio.create_task(run_step(self.steps[number], inputs.pop(number, {})))] = number
                ready.clear()
                await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                for task in [task for task in running if task.done()]:
                    pass_on(running.pop(task), task.result())
        finally:
            for task in running:
                task.cancel()
                task.add_done_callback(_forget)
        return inputs[_OUTSIDE]


def _forget(task: asyncio.Task[Feeds]) -> None:
    """Retrieves the exception, or asyncio would log it."""
    if not task.cancelled():
        task.exception()
