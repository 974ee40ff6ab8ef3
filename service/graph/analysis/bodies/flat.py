"""A graph with the contents of its bodies in the open, where probes can observe them."""

from dataclasses import dataclass, field
from typing import NamedTuple

import onnx

from service.graph.files import Model


class State(NamedTuple):
    """A value that a loop carries: as an iteration takes it, as that gives it, and as the loop gives it."""

    before: str
    after: str
    final: str


class Stacked(NamedTuple):
    """A scan output: the result of one iteration, and those of all along `axis`."""

    each: str
    final: str
    axis: int
    # If false, the results are concatenated along an axis that they have.
    is_new_axis: bool = True


class Loop(NamedTuple):
    """A Loop or Scan, by the names in a copy of its body. The copy stands for any iteration."""

    node: onnx.NodeProto
    counter: str
    # The most iterations, the condition before the first, and the condition after each. Empty if there is none.
    limit: str
    starts: str
    goes_on: str
    states: list[State]
    stacked: list[Stacked]
    # Whether its iterations can take different branches.
    may_branch: bool
    # Whether the copy stands only for the iterations after the first, which has a copy of its own.
    is_peeled: bool = False

    @property
    def controls(self) -> list[str]:
        return [name for name in (self.limit, self.starts, self.goes_on) if name]

    @property
    def values(self) -> list[str]:
        """The values of the copy on which the proof rests."""
        states = (name for state in self.states for name in (state.before, state.after))
        return [self.counter, *self.controls, *states, *(stacked.each for stacked in self.stacked)]


class Branch(NamedTuple):
    node: onnx.NodeProto
    taken: bool


@dataclass(frozen=True)
class Flat:
    """Each If is replaced by one branch. Each Loop and Scan stays, and follows a copy of its body."""

    model: Model
    # In the order in which to follow them.
    nodes: list[onnx.NodeProto]
    # The original's outputs. `model` has further ones, so that the conditions and the copies are computed.
    outputs: list[str]
    # By the name of its condition.
    branches: dict[str, Branch] = field(default_factory=dict)
    # By the name of each output.
    loops: dict[str, Loop] = field(default_factory=dict)
    # The values that must be observed, even if no input reaches them.
    observed: list[str] = field(default_factory=list)

    @property
    def counters(self) -> set[str]:
        return {loop.counter for loop in self.loops.values()}

    @property
    def carried(self) -> dict[str, Loop]:
        return {state.before: loop for loop in self.loops.values() for state in loop.states}

    @property
    def controls(self) -> dict[str, onnx.NodeProto]:
        """The conditions and trip counts, each with the node that it steers."""
        of_loops = {name: loop.node for loop in self.loops.values() for name in loop.controls}
        return of_loops | {name: branch.node for name, branch in self.branches.items()}

    def loop_of(self, node: onnx.NodeProto) -> Loop | None:
        return next((self.loops[name] for name in node.output if name in self.loops), None)
