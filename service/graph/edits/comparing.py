"""Compares an edited model's answers and speed with its parent's."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import onnx

from service.core.errors import listing
from service.core.tensors import Feeds, Tensor
from service.graph.edits.freed_sizes import try_freed_sizes
from service.graph.edits.likeness import with_likeness
from service.graph.edits.timing import time_both
from service.graph.edits.trial import Cases, Trial, differences
from service.graph.files import Model
from service.graph.probes import NoProbes
from service.runtime.session import SessionError
from service.schemas.comparison import Comparison


class Parent:
    """The parent, and a copy that also returns the inner values at which the edits cut it. Raises SessionError."""

    def __init__(self, model: Model, weights_folder: Path, cuts: Collection[str]) -> None:
        self.whole = self.exposed = Trial(model, weights_folder)
        graph = model.graph
        known = {name for node in graph.node for name in node.output}
        known |= {value.name for value in graph.input} | {weight.name for weight in graph.initializer}
        self.cuts = sorted(known.intersection(cuts))
        # Extra outputs prevent fusions, so only the whole model is timed.
        if inner := [name for name in self.cuts if name not in self.whole.signature.output_by_name]:
            graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
            self.exposed = Trial(model, weights_folder)


def compare(
    original: Parent,
    child: Trial,
    renamed: Mapping[str, str],
    samples: Mapping[str, Tensor] | None,
    keep: Callable[[Comparison], None],
) -> Comparison:
    """Runs both versions on the parent's `samples`, or on generated inputs. `keep` gets the answers' comparison."""
    parent = original.exposed
    inputs = _pairs([*parent.signature.input_by_name, *original.cuts], child.signature.input_by_name, renamed)
    outputs = _pairs(parent.signature.output_by_name, child.signature.output_by_name, renamed)
    if not outputs:
        return Comparison(reason="the two versions have no output in common")
    if new := [spec.name for spec in child.signature.required if spec.name not in inputs]:
        return Comparison(reason=f"the parent does not have the inputs {listing(new)}")
    if parent.draws_random_numbers or child.draws_random_numbers:
        return Comparison(reason="the model draws random numbers")
    try:
        before, after = _both_answers(parent, child, inputs, samples)
    except (NoProbes, SessionError) as error:
        return Comparison(reason=f"no input was found that both versions answer ({error})")
    paired = [{now: answer[was] for now, was in outputs.items() if was in answer} for answer in before.answers]
    if not (measured := differences(paired, after.answers)):
        return Comparison(reason="no output that both versions have can be received")
    with_rows = next(iter(parent.signature.row_inputs), None)
    comparison = Comparison(
        ok=not any(each.differs for each in measured.values()),
        inputs=before.source,
        rows=sum(len(feeds[with_rows]) if with_rows else 1 for feeds in before.feeds),
    )
    for name, difference in measured.items():
        values = [(old[name], new[name]) for old, new in zip(paired, after.answers, strict=True)]
        comparison.outputs[name] = with_likeness(difference, values, before.feeds)
    keep(comparison)
    with contextlib.suppress(SessionError):
        comparison.freed_sizes = try_freed_sizes(parent.signature, child, inputs, after.feeds[0])
        keep(comparison)
        comparison.speed = time_both(original.whole, before.feeds[0], child, after.feeds[0])
    return comparison


def _pairs(before: Collection[str], after: Mapping[str, object], renamed: Mapping[str, str]) -> dict[str, str]:
    """Maps the child's input or output names to the parent's. An equal name wins over a recorded rename."""
    return {renamed[was]: was for was in before if renamed.get(was) in after} | {
        now: now for now in after if now in before
    }


def _both_answers(
    parent: Trial, child: Trial, inputs: Mapping[str, str], samples: Mapping[str, Tensor] | None
) -> tuple[Cases, Cases]:
    try:
        cases = parent.cases(samples)
        return cases, _answered(child, cases, inputs)
    except (NoProbes, SessionError):
        # The parent cannot be given a value that it computes.
        if not parent.signature.input_by_name.keys() >= set(inputs.values()):
            raise
    # The child may accept fewer inputs than its parent did, as after its shapes were fixed.
    cases = child.cases(samples and {now: samples[was] for now, was in inputs.items() if was in samples})
    return _answered(parent, cases, {was: now for now, was in inputs.items()}), cases


def _answered(trial: Trial, cases: Cases, sources: Mapping[str, str]) -> Cases:
    """Runs the trial on the other version's inputs, or on its values where the graph was cut."""
    known = ({**answer, **feeds} for feeds, answer in zip(cases.feeds, cases.answers, strict=True))
    fitted = [trial.fit({name: each[source] for name, source in sources.items() if source in each}) for each in known]
    if any(feeds is None for feeds in fitted):
        raise NoProbes("their inputs differ in type or shape")
    requests: list[Feeds] = [feeds for feeds in fitted if feeds is not None]
    return Cases(cases.source, requests, trial.answers(requests))
