"""Holds the edits that promise the same answers to that promise."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from service.errors import Invalid, quote
from service.graph.edit.draft import Draft
from service.lab.probes import NoProbes
from service.lab.trial import Answer, Cases, Trial
from service.runtime.agreement import COARSE_TOLERANCE, GPU_TOLERANCE, agree, first_disagreement
from service.runtime.session import SessionError
from service.tensors import Tensor, Value


@contextmanager
def same_answers(draft: Draft, op: str, samples: Mapping[str, Tensor] | None, scratch: Path) -> Iterator[None]:
    """Around an edit that changes the draft in place."""
    try:
        cases, tolerance = _before(draft, samples, scratch)
    except (NoProbes, SessionError) as error:
        draft.warnings.append(f"the answers after {op} were not checked, since the model could not be run ({error})")
        yield
        return
    yield
    try:
        answers = Trial.of(draft, scratch).answers(cases.feeds)
    except SessionError as error:
        raise _changed(f"onnxruntime cannot run its result ({error})") from None
    for expected, found in zip(cases.answers, answers, strict=True):
        if name := _first_change(expected, found, tolerance):
            inputs = "the samples" if cases.source == "samples" else "made-up inputs"
            raise _changed(f"on {inputs} it moves the output {quote(name)} by more than {tolerance:g}")


def _before(draft: Draft, samples: Mapping[str, Tensor] | None, scratch: Path) -> tuple[Cases, float]:
    trial = Trial.of(draft, scratch)
    if trial.draws_random_numbers:
        raise NoProbes("it draws random numbers")
    return trial.cases(samples), COARSE_TOLERANCE if trial.computes_in_float16 else GPU_TOLERANCE


def _first_change(expected: Answer, found: Answer, tolerance: float) -> str | None:
    names = list(expected)
    # Rounding grows with an output's largest element, also where its terms cancel to nearly nothing.
    after = [
        expected[name] if agree(expected[name], found[name], tolerance, _scale(expected[name])) else found[name]
        for name in names
    ]
    return first_disagreement(names, list(expected.values()), after, tolerance)


def _scale(value: Value) -> float:
    if not isinstance(value, np.ndarray) or value.dtype.kind != "f":
        return 1
    return float(np.abs(value[np.isfinite(value)]).max(initial=1))


def _changed(reason: str) -> Invalid:
    return Invalid("answers_changed", f"{reason}, where it should change nothing; leave this edit out")
