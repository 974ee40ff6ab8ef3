"""Logits as labels and scores."""

import numpy as np

from service.core.tensors import Spec, Tensor, Value
from service.schemas.tasks import TaskPlan

CLASS_OUTPUTS = (Spec("label", "string", ("N",)), Spec("scores", "seq(map(string,float32))", None))


def sigmoid(logits: Tensor) -> Tensor:
    scores: Tensor = np.exp(-np.logaddexp(0, -logits))
    return scores


def classes(plan: TaskPlan, logits: Tensor) -> dict[str, Value]:
    """Returns CLASS_OUTPUTS for logits of shape [N, labels]."""
    scores = logits.astype(np.float64)
    if plan.activation == "sigmoid":
        scores = sigmoid(scores)
    elif plan.activation == "softmax":
        scores = np.exp(scores - scores.max(axis=1, keepdims=True))
        scores /= scores.sum(axis=1, keepdims=True)
    labels = plan.labels or [f"LABEL_{index}" for index in range(logits.shape[1])]
    # ImageNet has two classes called "crane". Such a name gets the higher score, as `label` does.
    first = {label: index for index, label in reversed(list(enumerate(labels)))}
    for index, label in enumerate(labels):
        if first[label] != index:
            scores[:, first[label]] = np.maximum(scores[:, first[label]], scores[:, index])
    best = [labels[index] for index in logits.argmax(axis=1)]
    names, columns = list(dict.fromkeys(labels)), sorted(first.values())
    return {
        "label": np.array(best, object),
        "scores": [dict(zip(names, row, strict=True)) for row in scores[:, columns].tolist()],
    }
