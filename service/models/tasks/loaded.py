"""What a loaded version holds for its task."""

import asyncio
from dataclasses import dataclass, field, replace
from pathlib import Path

from service.codecs.tokenizer import Tokenizer, missing_tokenizers, unusable_tokenizer
from service.core.errors import Invalid
from service.schemas.tasks import TaskPlan

# A tokenizer takes about so many times the size of its file.
_GROWTH = 35
# If all large requests shared the model, all could miss their deadlines.
_LARGE_AT_ONCE = 2
# A file of a few bytes can become a tensor of a megabyte, so the limit on requests' bytes does not bound these.
MOST_PREPARED_IMAGES = 512


_NO_TASK = TaskPlan(problem=Invalid("no_task", "the model has no task; send `inputs`"))


@dataclass(frozen=True)
class LoadedTask:
    plan: TaskPlan = field(default_factory=lambda: _NO_TASK)
    tokenizer: Tokenizer | None = None
    # What it counts as in the memory budget.
    size: int = 0
    # A copy that `replace` makes has permits of its own.
    large_permits: asyncio.Semaphore = field(init=False, default_factory=lambda: asyncio.Semaphore(_LARGE_AT_ONCE))
    image_permits: asyncio.Semaphore = field(
        init=False, default_factory=lambda: asyncio.Semaphore(MOST_PREPARED_IMAGES)
    )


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
