"""The edit `dynamic_batch`: runs the original, has the graph rewritten, and proves the result."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from service.core.errors import Invalid, quote
from service.core.tensors import Feeds, Signature, Spec, Tensor, Value
from service.graph.analysis.rows.flow import Layout
from service.graph.analysis.rows.observed import NotProven, Observations, expose
from service.graph.draft.draft import Draft
from service.graph.edits.dynamic_batch import interface
from service.graph.edits.dynamic_batch.choice import Layouts, RowsMeet, choose_layouts
from service.graph.edits.dynamic_batch.flat import Flat
from service.graph.edits.dynamic_batch.rewrite import InsideFunction, Rewriter
from service.graph.edits.dynamic_batch.survey import HIDDEN, Survey
from service.graph.edits.dynamic_batch.verification import REMEDY, Original
from service.graph.edits.trial import Trial, merge_analysis, why_unmerged
from service.graph.edits.verifying import unverified
from service.graph.files import Model
from service.graph.opsets.downgrade import for_runtime
from service.graph.probes import probe_threads, stack_rows
from service.graph.walk import has_bodies, label, operator
from service.runtime.agreement import tolerances
from service.runtime.onnxruntime_sessions import open_as_written
from service.runtime.session import SessionError
from service.schemas.edits import DynamicBatch, refused


def dynamic_batch(draft: Draft, samples: Mapping[str, Tensor] | None, scratch: Path, edit: DynamicBatch) -> None:
    """Gives the draft a dynamic batch axis, in place. If it raises, the draft is unchanged."""
    try:
        trial = Trial.of(draft, scratch)
    except SessionError as error:
        raise refused(f"the model does not load ({error}); correct that in an earlier edit") from None
    lead = _leading_input(trial.signature)
    rewriting = _BatchRewrite(draft, trial, lead, samples, scratch)
    # A free first dimension may have been declared over Reshapes that still hold a 1.
    if lead.has_free_rows and rewriting.takes_several_rows():
        draft.warnings.append("the batch size is free already, so dynamic_batch changed nothing")
        return
    if trial.draws_random_numbers:
        raise refused(f"the model draws random numbers, so its answers cannot be compared; {REMEDY}")
    result = rewriting.rewritten()
    result.warnings += [unverified(edit, f"a branch of {node} could not be run", REMEDY) for node in rewriting.not_run]
    draft.adopt(result.model)
    draft.warnings[:] = result.warnings


def _leading_input(signature: Signature) -> Spec:
    """Returns the input whose first dimension is most likely the batch."""
    returned = {spec.shape[0] for spec in signature.outputs if spec.shape}

    def likelihood(spec: Spec) -> tuple[bool, bool, bool]:
        assert spec.shape
        return len(spec.shape) > 1, spec.shape[0] in returned, spec.has_free_rows or spec.shape[0] == 1

    shaped = [spec for spec in signature.required if spec.is_tensor and spec.shape and spec.shape[0] != 0]
    if not shaped:
        raise refused("no input declares a first dimension that could be the batch; give one with set_input_shapes")
    return max(shaped, key=likelihood)


class _BatchRewrite:
    """Tries the dynamic batch rewrite on copies of the draft."""

    def __init__(
        self, draft: Draft, trial: Trial, lead: Spec, samples: Mapping[str, Tensor] | None, scratch: Path
    ) -> None:
        self._draft, self._scratch, self._signature = draft, scratch, trial.signature
        first = (lead.shape or (1,))[0]
        self._batch = first if isinstance(first, int) else 1
        others = [spec for spec in trial.signature.required if spec is not lead and spec.is_tensor and spec.shape]
        alike = [spec.name for spec in others if (spec.has_free_rows and lead.has_free_rows) or _first(spec) == first]
        self._first_axis = [lead.name, *alike]
        self._candidates = self._first_axis + [
            spec.name for spec in others if spec.name not in alike and _is_state(spec, self._batch)
        ]
        # The candidates that turned out to hold no rows, each with the reason.
        self._set_aside: dict[str, RowsMeet] = {}
        # The If nodes with a branch that some request may take, and that was left as it is.
        self.not_run: list[str] = []
        self._original = Original(trial, samples, self._first_axis, self._batch)
        self._plain = dict.fromkeys((*self._first_axis, *trial.signature.output_names), Layout(0))
        self._model, self._folder = interface.runnable(draft, scratch)
        self._tolerance = tolerances(trial.signature.output_names, trial.behind_float16)

    def takes_several_rows(self) -> bool:
        """Whether the original already accepts a larger batch, in which case its answers must not change."""
        return any(self._original.answers(self._stacked(group + group[:1])) for group in self._original.groups)

    def rewritten(self) -> Draft:
        if interface.measures_shapes(self._draft) and (rewritten := self._only_declared()) is not None:
            return rewritten
        try:
            try:
                return self._rewrite(self._draft.copy())
            except InsideFunction:
                interface.inline_functions(inlined := self._draft.copy())
                self._model, self._folder = interface.runnable(inlined, self._scratch)
                return self._rewrite(inlined)
        except (RowsMeet, NotProven, Invalid) as error:
            # If an input was wrongly taken to be shared, the cause is what ruled out its rows.
            cause = next(iter(self._set_aside.values()), error)
            raise cause if isinstance(cause, Invalid) else refused(f"{cause}; {REMEDY}") from None
        except SessionError as error:
            raise refused(f"the batch could not be followed through the model ({error}); {REMEDY}") from None

    def _only_declared(self) -> Draft | None:
        """Tries only declaring the batch axis, which may do for a graph that computes its shapes. None if not."""
        rewritten = self._draft.copy()
        interface.declare_batch(rewritten, self._plain, self._batch)
        try:
            self._original.require_same_answers(Trial.of(rewritten, self._scratch), self._plain, self._tolerance)
        except (Invalid, SessionError):
            return None
        analysis = merge_analysis(rewritten, self._stacked(self._original.groups[0]), self._scratch)
        # Unless the proof holds at all lengths, another length may take a branch in which the batch is still fixed.
        may_branch = analysis.equal_sizes is None and has_bodies(self._model)
        return rewritten if analysis.mergeable and not may_branch else None

    def _stacked(self, batches: list[Feeds]) -> Feeds:
        return stack_rows(batches, self._first_axis)

    def _rewrite(self, rewritten: Draft) -> Draft:
        survey, layouts = self._follow(*_observe(self._model, self._folder, [g[0] for g in self._original.groups]))
        if survey.rows.isdisjoint(self._signature.output_names):
            raise refused(
                f"no output depends on the rows of {quote(self._candidates[0])}; there is no batch to rewrite"
            )
        Rewriter(rewritten, survey, layouts).rewrite()
        interface.declare_batch(rewritten, layouts, self._batch, survey)
        edges = {name: layouts[name] for name in (*survey.carriers, *self._signature.output_names) if name in layouts}
        for name, layout in edges.items():
            if layout != HIDDEN and survey.shape(name)[layout.axis] == layout.inner * self._batch:
                edges[name] = Layout(layout.axis, 0)
        self._prove(rewritten, survey, edges)
        return rewritten

    def _prove(self, rewritten: Draft, survey: Survey, edges: Layouts) -> None:
        trial = Trial.of(rewritten, self._scratch)
        try:
            self._original.require_same_answers(trial, edges, self._tolerance)
        except Invalid:
            if (suspect := survey.first_unknown_node()) is None:
                raise
            raise NotProven(
                f"with a dynamic batch, the model answers differently, and {label(suspect)} may work across rows"
            ) from None
        if reason := why_unmerged(rewritten, self._stacked(self._original.groups[0]), self._scratch):
            rewritten.warnings.append(f"the batch is free, but requests will not be merged: {reason}")
        rewritten.warnings += [
            f"the input {quote(name)} keeps its shape, and all rows share it" for name in self._set_aside
        ]
        self.not_run = [label(node) for node in survey.flat.skipped if node.input[0] in survey.unsteady]

    def _follow(self, flat: Flat, runs: list[Observations]) -> tuple[Survey, Layouts]:
        """Chooses the layouts. An input that cannot hold rows has the batch's size by chance, and is shared."""
        carriers = list(self._candidates)
        while True:
            unsteady = [spec.name for spec in self._signature.inputs if spec.name not in carriers or _has_length(spec)]
            survey = Survey(flat, runs, self._batch, carriers, unsteady)
            try:
                return survey, choose_layouts(survey, self._signature.output_names)
            except RowsMeet as error:
                suspects = [name for name in carriers[1:] if not survey.reached_from([name]).isdisjoint(error.values)]
                if not suspects:
                    raise
                shared = min(reversed(suspects), key=lambda name: len(survey.shape(name)))
                carriers.remove(shared)
                self._set_aside[shared] = error


def _first(spec: Spec) -> int | str | None:
    return spec.shape[0] if spec.shape else None


def _is_state(spec: Spec, batch: int) -> bool:
    return spec.shape is not None and len(spec.shape) == 3 and spec.shape[1] == batch


def _has_length(spec: Spec) -> bool:
    return not all(isinstance(size, int) for size in (spec.shape or ())[1:])


def _observe(model: Model, folder: Path, cases: list[Feeds]) -> tuple[Flat, list[Observations]]:
    """Runs the model on each case and records its values, including those in the branches that are taken."""
    model = for_runtime(model, folder)
    flat = Flat(model, lambda condition, value: True)
    try:
        return flat, _run(flat, folder, cases)
    except SessionError:
        if not flat.steering:
            raise
    # A branch may fail where it is not taken. Each round enters the taken ones, one level deeper.
    taken: dict[str, bool] = {}
    while True:
        flat = Flat(model, lambda condition, value: taken.get(condition) == value)
        runs = _run(flat, folder, cases[:1])
        conditions = {node.input[0]: bool(runs[0].contents[1][node.input[0]]) for node in flat.skipped}
        if conditions.keys() <= taken.keys():
            return flat, runs
        taken.update(conditions)


def _run(flat: Flat, folder: Path, cases: list[Feeds]) -> list[Observations]:
    linked = (name for link in flat.links for name in (link.source, link.target))
    returned = (value.name for value in flat.model.graph.output)
    steering = (name for _, name in flat.steering)
    # Fixed indices may number the rows, however many there are.
    indices = (node.input[1] for node in flat.nodes if operator(node) in ("Gather", "GatherND"))
    exposed = expose(flat.model, [*cases[0], *flat.iterated, *linked, *returned, *steering, *indices])
    session, names = open_as_written(exposed.serialized, folder, probe_threads()), exposed.varying + exposed.fixed
    runs = [Observations() for _ in cases]
    for run, feeds in zip(runs, cases, strict=True):
        values = zip(names, session.run(names, feeds), strict=True)
        run.add(1, {name: _as_tensor(value) for name, value in values}, exposed.weights)
    return runs


def _as_tensor(value: Value) -> Value:
    """Represents a sequence by its first item, since the batch is on the same axis in each."""
    return value[0] if isinstance(value, list) and value and isinstance(value[0], np.ndarray) else value
