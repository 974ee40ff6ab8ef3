"""Edits a file without a server, with the same sandbox and the same validation."""

import asyncio
import filecmp
import json
import tempfile
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

from service.catalog.descriptions import ports
from service.cli.local_sandbox import local_sandbox
from service.cli.model_files.upload import find_weights
from service.cli.saving import put_in_place, scratch_near
from service.cli.terminal import CliError
from service.graph import lfs
from service.schemas.analysis import Analysis
from service.schemas.edits import Edit
from service.schemas.jobs.edit import ApplyEdits, Edited
from service.schemas.jobs.job import Source
from service.schemas.jobs.validate import Validate
from service.store.staging import Staging


class Destination(NamedTuple):
    model: Path
    force: bool
    # Whether the user named it. Such a file is replaced, as a compiler's output is.
    is_chosen: bool


def edit_locally(
    model: Path, edits: list[Edit], fragments: Mapping[str, Path], samples: Path | None, destination: Destination | None
) -> dict[str, Any]:
    """Applies the edits, and returns those fields of a server's reply that apply to a file."""
    if destination is not None:
        _protect_originals(destination, [model, *find_weights(model).values(), *filter(None, [samples])])
    weights = {file: find_weights(file) for file in (model, *fragments.values())}
    for found in weights.values():
        lfs.refuse_pointers(found)
    scratch: AbstractContextManager[Path | str]
    scratch = (
        tempfile.TemporaryDirectory(prefix="ortserve-") if destination is None else scratch_near(destination.model)
    )
    with scratch as folder:
        staging = Staging(Path(folder).absolute())

        def staged(file: Path, samples: Path | None = None) -> Source:
            copies = {location: staging.copy(each) for location, each in weights[file].items()}
            return Source(model=staging.copy(file), weights=copies, samples=samples and staging.copy(samples))

        sources = {ref: staged(file) for ref, file in fragments.items()}
        edited, analysis = asyncio.run(_edit(staging.folder, staged(model, samples), edits, sources))
        if destination is not None:
            _write(edited, destination)
    return {
        "file": destination and str(destination.model),
        "sha256": edited.model.name,
        **ports(analysis.signature),
        "batching": {"mergeable": analysis.mergeable, "reason": analysis.reason},
        "warnings": [*edited.warnings, *analysis.warnings],
        "diff": edited.diff.model_dump(),
        "comparison": json.loads(edited.comparison.model_dump_json()),
    }


async def _edit(
    scratch: Path, parent: Source, edits: list[Edit], fragments: dict[str, Source]
) -> tuple[Edited, Analysis]:
    sandbox = local_sandbox()
    edited = await sandbox.run(scratch, ApplyEdits(parent, edits, fragments, has_own_samples=bool(parent.samples)))
    return edited, (await sandbox.run(scratch, Validate(edited))).analysis


def _protect_originals(destination: Destination, originals: list[Path]) -> None:
    target = destination.model
    if not destination.force and target.exists() and any(target.samefile(file) for file in originals):
        raise CliError(f"{target} is a file that the edit reads; choose another place with -o, or pass --force")


def _write(edited: Edited, destination: Destination) -> None:
    target = destination.model
    weights = {target.parent / location: file for location, file in edited.weights.items()}
    if target in weights:
        raise CliError(f"the model's weights are named {target.name} too; give it another name with -o")
    # Weights files that are already in place, as beside the original, are left alone.
    missing = {path: file for path, file in weights.items() if not (path.is_file() and filecmp.cmp(path, file, False))}
    if destination.is_chosen:
        put_in_place(missing, overwrite=destination.force)
        put_in_place({target: edited.model}, overwrite=True)
    else:
        put_in_place(missing | {target: edited.model}, overwrite=destination.force)
