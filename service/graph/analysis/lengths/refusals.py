"""Why a node keeps a model from being padded, and what its owner can do about it."""

from service.graph.analysis.lengths.intervals import Intervals
from service.graph.analysis.rows.observed import NotProven, Step
from service.graph.walk import label

_UNFUSED = "upload the model as it was exported, since onnxruntime fuses it by itself"
_REMEDIES = {
    **dict.fromkeys(
        ("ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare", "MatMul"), "multiply its input by the mask"
    ),
    "ReduceMean": "sum the masked positions, and divide by the sum of the mask",
    **dict.fromkeys(("ReduceMin", "ArgMin"), "negate the values, and take a masked maximum"),
    "Einsum": "write it as a MatMul",
    **dict.fromkeys(("Gather", "Slice"), "return all positions, or only the first"),
    **{
        f"com.microsoft.{name}": _UNFUSED
        for name in (
            "Attention",
            "MultiHeadAttention",
            "EmbedLayerNormalization",
            "SkipLayerNormalization",
            "SkipSimplifiedLayerNormalization",
            "FusedMatMul",
        )
    },
}


def along_length(step: Step, remedy: str | None = None) -> NotProven:
    remedy = remedy or _REMEDIES.get(step.operator)
    cause = f"{label(step.node)} works along the length, and nothing keeps the padding out of it"
    return NotProven(f"{cause}; {remedy}" if remedy else cause)


def not_sunk(step: Step) -> NotProven:
    return along_length(
        step, "keep the real scores bounded, and set the masked ones to the lowest float or minus infinity"
    )


def not_finite(step: Step, intervals: Intervals, name: str) -> NotProven:
    return along_length(
        step,
        f"{intervals.culprits.get(name, 'a constant')} may give a NaN or an infinity, so add an epsilon to it, "
        "clip its input, or compute it in float32",
    )


def unknown_attention(step: Step) -> NotProven:
    return along_length(step, "export it without a cache, with a mask for the keys, or at an opset below 23")


def leak(step: Step) -> NotProven:
    return NotProven(
        f"the length reaches the values of {label(step.node)}; use the sum of the mask in place of the length"
    )


def uneven(step: Step) -> NotProven:
    return NotProven(f"the result of {label(step.node)} does not have one entry for each position")
