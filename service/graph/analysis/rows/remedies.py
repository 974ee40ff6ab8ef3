"""What the owner of a model can do about the node at which the proof of merging stopped."""

from service.graph.analysis.rows.axes import MOST_ROWS
from service.graph.analysis.rows.observed import Step

FREE_THE_BATCH = "apply the edit `dynamic_batch`"
KEEP_ROWS_FIRST = "give it one entry for each row on its first axis, or drop it with the edit `set_outputs`"
RAISE_MEMORY = "raise `admission_memory_mb`, and upload the model again"
TRUST_OPERATOR = "if you know that it does, set `batching` to force"

_QUANTIZE_AGAIN = "its scale depends on the whole batch, so `quantize` the original with another method than dynamic"
_BY_OPERATOR = {
    "DynamicQuantizeLinear": _QUANTIZE_AGAIN,
    "com.microsoft.DynamicQuantizeMatMul": _QUANTIZE_AGAIN,
    "com.microsoft.DynamicQuantizeLSTM": _QUANTIZE_AGAIN,
    "Slice": f"if it is meant to keep all rows, give it an end of at least {MOST_ROWS} with the edit `set_initializer`",
}


def remedy_for(step: Step) -> str | None:
    """Returns None for a node that is meant to mix rows."""
    if step.operator == "Squeeze" and not step.has(1) and not step.attribute("axes"):
        return "name the axes that it should drop, since it also drops that of a single row"
    if step.operator == "StringNormalizer" and step.attribute("stopwords"):
        return "it drops each row that is a stop word, so remove its `stopwords` with the edit `set_attribute`"
    return _BY_OPERATOR.get(step.operator)
