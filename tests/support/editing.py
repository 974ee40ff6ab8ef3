"""Edits in the test's own process, for the many cases that need no server."""

from pathlib import Path

import onnx

from service.graph.edit.draft import Draft


def draft_of(model, weights_folder=Path("nowhere")):
    """Leaves the ModelProto as it is."""
    return Draft(onnx.ModelProto.FromString(model.SerializeToString()), weights_folder)
