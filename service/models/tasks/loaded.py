"""What a loaded version holds for its task."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from service.codecs.tokenizer import Tokenizer, missing_tokenizers, unusable_tokenizer
from service.core.errors import Invalid
from service.schemas.tasks import TaskPlan

# A tokenizer takes about so many times the size of its file.
_GROWTH = 35


class LoadedTask(NamedTuple):
    plan: TaskPlan = TaskPlan(problem=Invalid("no_task", "the model has no task; send `inputs`"))
    tokenizer: Tokenizer | None = None
    # What it counts as in the memory budget.
    size: int = 0


def load_task(plan: TaskPlan, tokenizer_file: Path | None) -> LoadedTask:
    """Loads a tokenizer that has passed its check in the sandbox. It blocks."""
    if plan.text is None or tokenizer_file is None or plan.problem is not None:
        return LoadedTask(plan)
    if missing := missing_tokenizers():
        return LoadedTask(replace(plan, problem=missing))
    try:
        return LoadedTask(plan, Tokenizer(tokenizer_file, plan.text), _GROWTH * tokenizer_file.stat().st_size)
    # Another release of the library may have checked it. `inputs` must go on working.
    except Exception as error:
        return LoadedTask(replace(plan, problem=unusable_tokenizer(error)))
