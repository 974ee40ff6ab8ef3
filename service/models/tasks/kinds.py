"""The class of each task."""

from collections.abc import Collection

from service.core.errors import Invalid
from service.models.onnx import OnnxServable
from service.models.servable import Servable
from service.models.tasks.images import ClassifyImage
from service.models.tasks.task import Task
from service.models.tasks.text import Classify, Embed, Rerank
from service.schemas.tasks import TaskName

_KINDS: dict[TaskName, type[Task]] = {
    "embed": Embed,
    "rerank": Rerank,
    "classify": Classify,
    "classify_image": ClassifyImage,
}
_USES = {
    "embed": "send `text` to /predict, or use /v1/embeddings",
    "rerank": "use /v1/rerank",
    "classify": "send `text` to /predict",
    "classify_image": "send `images` to /predict",
}


def task_of(servable: Servable, wanted: Collection[TaskName]) -> Task:
    """Returns the version's task. Raises Invalid if it is none of those that could answer the request."""
    if not isinstance(servable, OnnxServable):
        raise Invalid("no_task", "only an ONNX model can have a task, and this is not one; send `inputs`")
    plan = servable.task.plan
    if plan.name is not None and plan.name not in wanted:
        raise Invalid(
            "wrong_task", f"the model's task is {plan.name}, which this request is not for; {_USES[plan.name]}"
        )
    if plan.problem is not None:
        raise plan.problem.within()
    assert plan.name is not None
    return _KINDS[plan.name](servable)
