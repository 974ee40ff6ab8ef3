"""Edits a graph and compares the result with its parent, or shows a graph, inside the child."""

import json
from pathlib import Path
from typing import Any

from service.codecs.inputs import feeds_from_arrays
from service.codecs.npy import write_npz
from service.core.errors import Invalid, ServiceError, Unavailable
from service.graph import weights
from service.graph.devices import find_device
from service.graph.draft.diff import Outline
from service.graph.draft.draft import Draft
from service.graph.draft.layout import lay_out
from service.graph.draft.view import view
from service.graph.edits.comparing import Parent, compare
from service.graph.edits.freed_sizes import warning_about
from service.graph.edits.steps import Steps
from service.graph.edits.trial import Trial
from service.graph.files import Model, read_model
from service.graph.gpu.job import copier_of
from service.graph.sources import read_linked, read_samples, save, unfit_samples, weights_folder
from service.runtime.inspection import InspectedSession
from service.runtime.session import Fault, SessionError, SessionSpec
from service.schemas.comparison import Comparison, Size
from service.schemas.edits import ConvertOpset, Optimize, Quantize, TensorizeTrees, ToFloat16, WholeGraph
from service.schemas.jobs.edit import GRAPH_FILE, ApplyEdits, Edited, ViewGraph
from service.schemas.jobs.job import Context

_KEEP_INPUTS = (ConvertOpset, Optimize, Quantize, TensorizeTrees, ToFloat16)


def apply_edits(job: ApplyEdits, context: Context[Edited]) -> Edited:
    return _Editing(job, context).perform()


def view_graph(job: ViewGraph, context: Context[None]) -> None:
    scratch, model = context.scratch, job.source.model
    if job.optimized_for is None:
        draft = Draft(read_linked(job.source).model, weights_folder(scratch, job.source))
    else:
        # A served model's file is in the same folder as its weights.
        file = scratch / "optimized.onnx"
        spec = SessionSpec(model, find_device(job.optimized_for), weights_folder=model.parent, optimized_file=file)
        try:
            InspectedSession(spec, 0, copier_of(model, model.parent, scratch))
        except SessionError as error:
            raise Unavailable("model_unavailable", f"the model does not load now ({error}); try again") from None
        draft = Draft(read_model(file)[0], scratch)
    _write_view(view(draft), scratch)


def _write_view(document: dict[str, Any], scratch: Path) -> None:
    (scratch / GRAPH_FILE).write_text(json.dumps(document, separators=(",", ":"), allow_nan=False), encoding="ascii")


class _Editing:
    def __init__(self, job: ApplyEdits, context: Context[Edited]) -> None:
        self._job, self._source = job, job.source
        self._context, self._scratch = context, context.scratch
        self._folder = weights_folder(context.scratch, job.source, *job.fragments.values())
        self._samples = read_samples(job.source.samples, context.caps.samples_bytes) if job.source.samples else None

    def perform(self) -> Edited:
        job, context = self._job, self._context
        steps = Steps(self._draft(), self._samples, job.fragments, self._scratch)
        misfit = self._misfit() if job.has_own_samples else None
        if misfit is not None and all(isinstance(edit, _KEEP_INPUTS) for edit in job.edits):
            raise unfit_samples(misfit)
        steps.is_activated = job.is_activated
        # Samples that the parent does not take may be for the inputs that the edits make.
        steps.keeps_samples = misfit is not None
        before = Outline(steps.draft)
        for index, edit in enumerate(job.edits):
            is_slow = isinstance(edit, WholeGraph)
            if is_slow or not index:
                context.begin(f"edit {index} ({edit.op})" if is_slow else "the list of edits")
            steps.apply(edit)
            if is_slow:
                context.begin(f"what follows edit {index} ({edit.op})")
        steps.finish()
        model = steps.draft.export()
        files = lay_out(model, self._folder, self._scratch)
        child = self._load(steps, model, next((file.parent for file in files.values()), self._scratch))
        samples = self._inherited_samples(steps, child)
        if samples is None and misfit is not None:
            raise unfit_samples(misfit)
        locations = self._name_locations(model, files)
        graph = view(steps.draft) if job.with_graph else None
        diff, saved_names = before.diff(steps.draft)
        if graph is not None:
            _write_view(graph | {"saved_names": saved_names}, self._scratch)
        edited = Edited(
            model=save(model.SerializeToString(), self._scratch),
            weights=locations,
            samples=samples,
            diff=diff,
            comparison=Comparison(reason="running the two versions crashed, or ran past probe_timeout_s"),
            warnings=list(dict.fromkeys(steps.draft.warnings)),
            renamed=steps.draft.renamed,
        )
        size = Size(before_bytes=self._source.size, after_bytes=edited.size)
        warnings, cuts = edited.warnings, steps.cuts

        def keep(comparison: Comparison) -> None:
            edited.warnings = [*warnings, *(warning_about(each) for each in comparison.freed_sizes if each.error)]
            edited.comparison, comparison.size = comparison, size
            context.checkpoint(edited)

        keep(edited.comparison)

        del steps, model, graph
        context.limit_time(context.caps.probe_seconds)
        try:
            parent = Parent(read_linked(self._source).model, self._folder, cuts)
            keep(compare(parent, child, edited.renamed, self._samples, keep))
        except SessionError as error:
            keep(Comparison(reason=f"onnxruntime cannot load the parent ({error})"))
        return edited

    def _draft(self) -> Draft:
        try:
            draft = Draft(read_linked(self._source).model, self._folder)
            draft.settle()
        except Invalid as error:
            raise error.within(code="invalid_model" if error.code == "invalid_edit" else error.code) from None
        return draft

    def _misfit(self) -> ServiceError | None:
        """Why the samples are no valid request to the parent, if they are not."""
        try:
            feeds_from_arrays(self._samples or {}, Trial(read_linked(self._source).model, self._folder).signature)
        except SessionError:
            return None
        except ServiceError as error:
            return error
        return None

    def _load(self, steps: Steps, model: Model, folder: Path) -> Trial:
        try:
            return Trial(model, folder)
        except SessionError as error:
            if error.fault is Fault.OUT_OF_MEMORY:
                raise MemoryError from None
            raise steps.unloadable(str(error)) from None

    def _inherited_samples(self, steps: Steps, child: Trial) -> Path | None:
        if self._samples is None:
            return None
        kept = {name: array for name, array in (steps.samples or {}).items() if name in child.signature.input_by_name}
        if steps.samples is None or child.fit(kept) is None:
            steps.draft.warnings.append("the samples do not fit the edited model's inputs, so it has none")
            return None
        is_same = list(kept) == list(self._samples)
        return self._source.samples if is_same else save(write_npz(kept), self._scratch)

    def _name_locations(self, model: Model, files: dict[str, Path]) -> dict[str, Path]:
        """Gives each weights file the name under which it was uploaded, or else one made from its digest."""
        known = {file.name: location for location, file in sorted(self._source.weights.items(), reverse=True)}
        names = {digest: known.get(digest, f"weights-{digest[:16]}.bin") for digest in files}
        weights.rename_files(model, names)
        return {names[digest]: file for digest, file in files.items()}
