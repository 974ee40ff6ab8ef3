"""What the server and its child process say to each other, through files in a scratch folder."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from service.verdict import Verdict

TASK_FILE = "task.json"
REPORT_FILE = "report.json"


class Caps(BaseModel):
    load_seconds: float
    probe_seconds: float
    memory_bytes: int
    samples_bytes: int


class Task(BaseModel):
    # `locate` only finds which weights files a model needs.
    action: Literal["locate", "admit"]
    model: Path
    # By the name they were uploaded under. They share a folder with the model, and are named by digest.
    weights: dict[str, Path] = {}
    samples: Path | None = None
    caps: Caps


class Report(BaseModel):
    """Rewritten after each stage, so that a child that dies has still said what it knew."""

    # An error's code and message.
    refusal: tuple[str, str] | None = None
    locations: list[str] = []
    # The digest of the file for each location.
    weights: dict[str, str] = {}
    # The digest of the file to load, in the scratch folder unless it is the upload itself.
    runnable: str | None = None
    # About this upload; those about the model are in the verdict.
    warnings: list[str] = []
    verdict: Verdict | None = None
    finished: bool = False
