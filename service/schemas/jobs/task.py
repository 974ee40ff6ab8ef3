"""The job that checks a version's tokenizer and configuration against its model."""

from dataclasses import dataclass
from pathlib import Path

from service.schemas.jobs.job import Job, Source
from service.schemas.tasks import TaskPlan


@dataclass
class TryTask(Job[None]):
    """Loads the tokenizer, and runs the model on a text or an image. It raises if the task cannot work."""

    function = "service.graph.analysis.task_trial:try_task"

    source: Source
    plan: TaskPlan
    tokenizer: Path | None
    # The element type of the model's input for images.
    pixel_type: str | None
