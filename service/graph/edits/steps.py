"""Applies a list of edits to a draft, and says which of them is to blame for a failure."""

import re
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from service.core.errors import Invalid, ServiceError, listing
from service.core.tensors import Tensor
from service.graph.draft import bridge
from service.graph.draft.draft import Draft
from service.graph.edits import boundary, wiring
from service.graph.edits.dynamic_batch.edit import dynamic_batch
from service.graph.edits.fragments import attach
from service.graph.edits.fragments.text import decode_fragment, parse_fragment
from service.graph.edits.infer_shapes.implied import infer_shapes
from service.graph.edits.precision.approximating import approximate
from service.graph.edits.trees.tensorize import tensorize_trees
from service.graph.edits.verifying import same_answers
from service.graph.files import Model
from service.graph.opsets.convert import convert_opset
from service.graph.opsets.downgrade import for_runtime
from service.graph.sources import read_linked
from service.runtime.onnxruntime_sessions import open_as_written
from service.runtime.session import SessionError
from service.schemas import edits
from service.schemas.edits import BrokenGraph, Edit, Encoded, Fragment, Stored, blamed_on, refused
from service.schemas.jobs.job import Source


class Steps:
    def __init__(
        self, draft: Draft, samples: dict[str, Tensor] | None, stored: Mapping[str, Source], scratch: Path
    ) -> None:
        self.draft = draft
        # Keyed by the inputs' current names.
        self.samples = samples
        # Whether the result is to become live at once.
        self.is_activated = False
        # Whether the samples outlive a fragment that changes what the inputs mean.
        self.keeps_samples = False
        # The values that were made inputs or outputs, by their names before any rename.
        self.cuts: set[str] = set()
        self._stored = stored
        self._scratch = scratch
        self._done: list[Edit] = []
        # The last edit that wired each node or value.
        self._wired_by: dict[str | None, int] = {}
        # For each node or weight that an edit added, the names of its values.
        self._given: list[list[str]] = []

    def apply(self, edit: Edit) -> None:
        if isinstance(edit, edits.WholeGraph):
            self._settle(f"before edit {len(self._done)} ({edit.op}), which needs a valid graph")
        is_fragment = isinstance(edit, edits.ApplyFragment | edits.PrependFragment)
        former = {node.name for node in self.draft.graph} if is_fragment else None
        with blamed_on(len(self._done), edit.op), _crashes_as_refusals():
            self._apply(edit)
        if former is not None:
            self._note(*(node.name for node in self.draft.graph if node.name not in former))
        self._done.append(edit)

    def finish(self) -> None:
        self._settle("at the end of the list")
        made = ([value for name in names if name for value in self.draft.names.values(name)] for names in self._given)
        # A misspelt weight is a new weight, and changes nothing.
        if idle := [each[0].name for each in made if each and not any(v.uses() or v.is_graph_output() for v in each)]:
            self.draft.warnings.append(
                f"nothing reads the new values {listing(dict.fromkeys(idle))}; check their names, "
                "or connect them with replace_input or set_outputs"
            )

    def _settle(self, when: str) -> None:
        try:
            self.draft.settle()
        except BrokenGraph as error:
            raise self._blamed(error.within(f"{when},", kind=Invalid), error.names) from None

    def unloadable(self, complaint: str) -> ServiceError:
        # Load it again with the generated node names, so that onnxruntime's error can name the node.
        folder = self.draft.weights_folder
        try:
            open_as_written(for_runtime(bridge.to_proto(self.draft.model), folder).SerializeToString(), folder, 1)
        except (SessionError, Invalid) as error:
            complaint = str(error)
        names = self.draft.names
        quoted = re.findall(r"""(?=\((.+?)\)|'(.+?)'|"(.+?)"|Node:(\S+))""", complaint)
        accused = [names.node(name) for groups in quoted for name in groups if names.has_node(name)]
        suspects = [each.name for node in accused for each in (node, *node.inputs) if each is not None]
        return self._blamed(refused(f"onnxruntime cannot load the result ({complaint}); correct that"), suspects)

    def _blamed(self, error: ServiceError, names: Iterable[str | None]) -> ServiceError:
        """Blames the error on the last edit that touched these nodes or values, or else the last possible one."""
        if not self._done:
            return error
        culprits = [self._wired_by[name] for name in names if name in self._wired_by]
        others = [index for index, edit in enumerate(self._done) if not isinstance(edit, edits.Rename)]
        index = max(culprits or others, default=len(self._done) - 1)
        return error.within(f"edit {index} ({self._done[index].op}):")

    def _apply(self, edit: Edit) -> None:
        draft = self.draft
        match edit:
            case edits.ApplyFragment():
                attach.apply_fragment(draft, edit, self._fragment(edit.fragment))
            case edits.PrependFragment():
                attach.prepend_fragment(draft, edit, self._fragment(edit.fragment))
                # An input that keeps its name and type still means something else now.
                self.samples = self.samples if self.keeps_samples else None
            case edits.AddNode():
                self._note(*(name for name in edit.inputs if not draft.names.values(name)))
                self._note(wiring.add_node(draft, edit).name)
                self._given.append(edit.outputs)
            case edits.RemoveNode():
                self._note(*(value.name for value in draft.names.node(edit.node).outputs))
                wiring.remove_node(draft, edit)
            case edits.ReplaceInput():
                self._note(edit.node, edit.value)
                wiring.replace_input(draft, edit)
            case edits.SetAttribute():
                self._note(edit.node)
                wiring.set_attribute(draft, edit)
            case edits.SetInitializer():
                self._note(edit.name)
                wiring.set_initializer(draft, edit)
                self._given.append([edit.name])
            case edits.Rename():
                moved = boundary.rename(draft, edit)
                self.samples = self.samples and {moved.get(name, name): v for name, v in self.samples.items()}
            case edits.SetOutputs():
                boundary.set_outputs(draft, edit)
                self._note_cuts(edit.outputs)
            case edits.Extract():
                boundary.extract(draft, edit)
                self._note_cuts([*edit.inputs, *edit.outputs])
            case edits.SetInputShapes():
                boundary.set_input_shapes(draft, edit)
            case edits.InferShapes():
                infer_shapes(draft)
            case edits.DynamicBatch():
                dynamic_batch(draft, self.samples, self._scratch, edit)
            case edits.ToFloat16() | edits.Quantize():
                self.draft = approximate(draft, edit, self.samples, self._scratch, self.is_activated)
            case _:
                with same_answers(draft, edit, self.samples, self._scratch):
                    _rewrite(draft, edit)

    def _note(self, *names: str | None) -> None:
        self._wired_by.update((name, len(self._done)) for name in names if name)

    def _note_cuts(self, names: list[str]) -> None:
        first_names = {now: first for first, now in self.draft.renamed.items()}
        self.cuts.update(first_names.get(name, name) for name in names)

    def _fragment(self, fragment: Fragment) -> Model:
        match fragment:
            case Stored():
                return read_linked(self._stored[fragment.ref]).model
            case Encoded():
                return decode_fragment(fragment.base64, self.draft.model.opset_imports)
            case _:
                return parse_fragment(fragment, self.draft.model.opset_imports)


def _rewrite(draft: Draft, edit: edits.Optimize | edits.ConvertOpset | edits.TensorizeTrees) -> None:
    match edit:
        case edits.Optimize():
            # Imported late, since onnxscript takes a second to import.
            from service.graph.edits.optimize.optimizing import optimize

            optimize(draft)
        case edits.ConvertOpset():
            convert_opset(draft, edit.opset)
        case edits.TensorizeTrees():
            tensorize_trees(draft, edit.strategy)


@contextmanager
def _crashes_as_refusals() -> Iterator[None]:
    """Reports any exception as a refused edit, since onnx's libraries raise all kinds on a malformed graph."""
    try:
        yield
    except (ServiceError, OSError, MemoryError):
        raise
    except Exception as error:
        traceback.print_exc()
        detail = f"{type(error).__name__}: {str(error).strip()[:200]}"
        raise refused(f"it failed on this graph ({detail}); check it and the edits before it") from None
