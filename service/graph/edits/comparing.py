"""Compares an edited model's answers and speed with its parent's."""

import contextlib
from collections.abc import Callable, Mapping

from service.core.errors import listing
from service.core.tensors import Feeds, Tensor
from service.graph.edits.likeness import with_likeness
from service.graph.edits.timing import time_both
from service.graph.edits.trial import Cases, Trial, differences
from service.graph.probes import NoProbes
from service.runtime.session import SessionError
from service.schemas.comparison import Comparison


def compare(
    parent: Trial,
    child: Trial,
    renamed: Mapping[str, str],
    samples: Mapping[str, Tensor] | None,
    keep: Callable[[Comparison], None],
) -> Comparison:
    """Runs both versions on the parent's `samples`, or on generated inputs. `keep` gets all but the speed."""
    inputs = _pairs(parent.signature.input_by_name, child.signature.input_by_name, renamed)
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
    comparison = Comparison(ok=not any(each.differs for each in measured.values()), inputs=before.source)
    for name, difference in measured.items():
        values = [(old[name], new[name]) for old, new in zip(paired, after.answers, strict=True)]
        comparison.outputs[name] = with_likeness(difference, values, before.feeds)
    keep(comparison)
    with contextlib.suppress(SessionError):
        comparison.speed = time_both(parent, before.feeds[0], child, after.feeds[0])
    return comparison


def _pairs(before: Mapping[str, object], after: Mapping[str, object], renamed: Mapping[str, str]) -> dict[str, str]:
    """Maps the child's input or output names to the parent's. An equal name wins over a recorded rename."""
    return {renamed[was]: was for was in before if renamed.get(was) in after} | {
        now: now for now in after if now in before
    }


def _both_answers(
    parent: Trial, child: Trial, inputs: Mapping[str, str], samples: Mapping[str, Tensor] | None
) -> tuple[Cases, Cases]:
    with contextlib.suppress(NoProbes, SessionError):
        cases = parent.cases(samples)
        return cases, _answered(child, cases, inputs)
    # The child may accept fewer inputs than its parent did, as after its shapes were fixed.
    cases = child.cases(samples and {now: samples[was] for now, was in inputs.items() if was in samples})
    return _answered(parent, cases, {was: now for now, was in inputs.items()}), cases


def _answered(trial: Trial, cases: Cases, sources: Mapping[str, str]) -> Cases:
    fitted = [
        trial.fit({name: feeds[source] for name, source in sources.items() if source in feeds}) for feeds in cases.feeds
    ]
    if any(feeds is None for feeds in fitted):
        raise NoProbes("their inputs differ in type or shape")
    requests: list[Feeds] = [feeds for feeds in fitted if feeds is not None]
    return Cases(cases.source, requests, trial.answers(requests))
