"""An ensemble's steps and the tensors between them, as far as its own configuration tells."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from service.core.errors import Invalid, listing, quote, suggest
from service.core.names import Ref
from service.models.calls import triton_ref
from service.schemas.triton_config import TritonConfig

# Those of nested ensembles count each time that they would run.
MOST_ENSEMBLE_STEPS = 256


class Step(NamedTuple):
    # From 1, in the order of the configuration.
    number: int
    ref: Ref
    # The ensemble's tensors, by the model's own names for them.
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]

    def __str__(self) -> str:
        return f"step {self.number} ({quote(self.ref.name)})"


def steps_of(triton_config: TritonConfig) -> list[Step]:
    """Empty for a model that is not an ensemble."""
    return [
        Step(
            number,
            triton_ref(step.get("model_name", ""), step.get("model_version", 0)),
            step.get("input_map", {}),
            # Sorted, so that all steps that ask a model for the same outputs can share its runs.
            dict(sorted(step.get("output_map", {}).items())),
        )
        for number, step in enumerate(triton_config.config.get("ensemble_scheduling", {}).get("step", ()), 1)
    ]


def with_nested(refs: Iterable[Ref], steps_in: Callable[[Ref], Iterable[Ref]]) -> Iterator[Ref]:
    """Yields each ref once, and those of the ensembles among them. It calls `steps_in` only after yielding the ref."""
    found = list(refs)
    for ref in found:
        yield ref
        found += [inner for inner in steps_in(ref) if inner not in found]


def step_refs(triton_config: TritonConfig) -> tuple[Ref, ...]:
    return tuple(dict.fromkeys(step.ref for step in steps_of(triton_config)))


class Graph:
    """Raises Invalid unless each tensor is written once and is read, with no cycle."""

    def __init__(self, triton_config: TritonConfig) -> None:
        self.triton_config, self.steps = triton_config, steps_of(triton_config)
        inputs, outputs = triton_config.listed_inputs, triton_config.listed_outputs
        if not (self.steps and inputs and outputs):
            raise invalid("an ensemble needs `input`, `output`, and a `step` in `ensemble_scheduling`", "add them")
        if len(self.steps) > MOST_ENSEMBLE_STEPS:
            raise too_many_steps()
        # For each tensor that is not an input: the step that writes it, and that model's name for it.
        self.writers: dict[str, tuple[Step, str]] = {}
        for step in self.steps:
            self._add(step)
        known = [*inputs, *self.writers]
        readers = {tensor: str(step) for step in self.steps for tensor in step.inputs.values()}
        readers = dict.fromkeys(outputs, "the ensemble's `output`") | readers
        for tensor, reader in readers.items():
            if tensor not in inputs and tensor not in self.writers:
                cause = f"{reader} needs the tensor {quote(tensor)}, which is no input and which no step writes"
                raise invalid(cause, suggest(tensor, known))
        try:
            TopologicalSorter({step.number: self.before(step.inputs.values()) for step in self.steps}).prepare()
        except CycleError as error:
            cycle = " -> ".join(str(self.steps[number - 1]) for number in error.args[1])
            raise invalid(f"the steps form a cycle: {cycle}", "correct their `input_map` or `output_map`") from None
        if unused := [tensor for tensor in known if tensor not in readers]:
            raise invalid(f"no step or output uses {listing(unused)}", "map each to a step's input, or remove it")

    def before(self, tensors: Iterable[str]) -> set[int]:
        """The numbers of the steps that write these tensors."""
        return {self.writers[tensor][0].number for tensor in tensors if tensor in self.writers}

    def needed_for(self, outputs: Iterable[str]) -> list[Step]:
        found, new = set[int](), self.before(outputs)
        while new:
            found |= new
            new = self.before(tensor for number in new for tensor in self.steps[number - 1].inputs.values()) - found
        return [self.steps[number - 1] for number in sorted(found)]

    def _add(self, step: Step) -> None:
        if not (step.ref.name and step.inputs and step.outputs):
            raise invalid(f"{step} is incomplete", "give it a `model_name`, an `input_map` and an `output_map`")
        for name, tensor in step.outputs.items():
            if tensor in self.writers or tensor in self.triton_config.listed_inputs:
                other = self.writers[tensor][0] if tensor in self.writers else "the ensemble's `input`"
                cause = f"the tensor {quote(tensor)} is written twice, by {other} and by {step}"
                raise invalid(cause, "give one of them another name")
            self.writers[tensor] = step, name


def too_many_steps() -> Invalid:
    return invalid(f"the ensemble has over {MOST_ENSEMBLE_STEPS} steps, with those of the ensembles in it", "use fewer")


def invalid(cause: str, remedy: str) -> Invalid:
    return Invalid("invalid_config", f"{cause}; {remedy}")
