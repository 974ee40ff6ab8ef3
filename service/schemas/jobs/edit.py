"""The jobs that edit a graph or show it."""

from dataclasses import dataclass

from service.schemas.comparison import Comparison, Diff
from service.schemas.edits import Edit
from service.schemas.jobs.job import Job, Source

# The graph as JSON, in the scratch folder. It is no part of a result, so that the serving process need not parse it.
GRAPH_FILE = "graph.json"


class Edited(Source):
    """Each file is in the scratch folder, or is one of the parent's."""

    diff: Diff
    comparison: Comparison
    warnings: list[str]
    # The present name of each input and output that was renamed, by its name in the parent.
    renamed: dict[str, str]


@dataclass
class ApplyEdits(Job[Edited]):
    """Applies edits, and gives files that load but are not validated. A crash while comparing keeps the result."""

    function = "service.graph.edits.jobs:apply_edits"
    # The parent and the result.
    copies = 2

    source: Source
    edits: list[Edit]
    # The models that the edits use as fragments, by the ref that they give.
    fragments: dict[str, Source]
    # Whether to write the result's GRAPH_FILE too.
    with_graph: bool = False
    # Whether the result is to become live at once.
    is_activated: bool = False
    # Whether the source's samples came with the edit. If they fit neither it nor the result, the edit is refused.
    has_own_samples: bool = False

    @property
    def model_bytes(self) -> int:
        return sum(source.size for source in (self.source, *self.fragments.values()))


@dataclass
class ViewGraph(Job[None]):
    """Writes GRAPH_FILE for an uploaded model, or for a served one as onnxruntime optimizes it for a device."""

    function = "service.graph.edits.jobs:view_graph"

    source: Source
    optimized_for: str | None = None
