"""Runs and compares files without a server, in the same sandbox."""

import asyncio
import hashlib
import json
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from service.cli.local_sandbox import local_sandbox
from service.cli.model_files.upload import find_weights
from service.cli.saving import put_in_place, scratch_near
from service.graph import lfs
from service.schemas.jobs.run import OUTPUTS_FILE, REPLY_FILE, REQUEST_FILE, STEPS_FILE, Run, Subject

Saves = Mapping[Literal["outputs", "steps"], Path]


def run_locally(models: Sequence[tuple[str, Path]], request: dict[str, Any], saves: Saves) -> bytes:
    """The reply that a server would give. Each model comes with the name that the reply is to show."""
    with tempfile.TemporaryDirectory(prefix="ortserve-") as folder:
        scratch = Path(folder)
        (scratch / REQUEST_FILE).write_text(json.dumps(request), encoding="ascii")
        run = Run(subjects=[_subject(*model, scratch) for model in models], results={"json", *saves})
        asyncio.run(local_sandbox().run(scratch, run))
        for kind, target in saves.items():
            with scratch_near(target) as near:
                moved = shutil.move(scratch / (OUTPUTS_FILE if kind == "outputs" else STEPS_FILE), near / kind)
                put_in_place({target: Path(moved)}, overwrite=True)
        return (scratch / REPLY_FILE).read_bytes()


def _subject(name: str, model: Path, scratch: Path) -> Subject:
    found = find_weights(model)
    lfs.refuse_pointers(found)
    # The sandbox needs the weights in one folder, and onnxruntime follows no link out of it.
    copies = {file: scratch / hashlib.sha256(bytes(file.resolve())).hexdigest() for file in found.values()}
    for file, copy in copies.items():
        if not copy.exists():
            shutil.copyfile(file, copy)
    return Subject(name=name, model=model.absolute(), weights={key: copies[file] for key, file in found.items()})
