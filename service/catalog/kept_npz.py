"""Kept requests as an npz that fits one version: stacked into rows, or each as a turn of its own."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from typing import Literal, NamedTuple, TypeAlias

from service.codecs.inputs import feeds_from_arrays
from service.codecs.npy import write_npz
from service.core.errors import Conflict, ServiceError
from service.core.state import with_state
from service.core.tensors import Feeds, Signature, Tensor, widened
from service.models.kept_requests import has_independent_rows
from service.runtime.padding import is_paddable, length_of, pad
from service.scheduling.planning import row_axes
from service.scheduling.rows import count_rows, group_key, stack
from service.schemas.analysis import Analysis, Padding

Form: TypeAlias = Literal["rows", "turns"]

# An array's header and its two entries in the zip, besides its name.
_ARRAY_BYTES = 300
# An npz with more is refused as input.
_MOST_ARRAYS_OF_TURNS = 2**16 - 1
_CHARACTER_BYTES = 4
_TOO_LARGE = "the file would be too large; raise keep_requests_mb and max_body_mb"


class Npz(NamedTuple):
    content: bytes
    requests: int
    # They say how many requests were left out, and why.
    warnings: list[str]


def to_npz(requests: list[Feeds], analysis: Analysis, state: Mapping[str, str], form: Form, most_bytes: int) -> Npz:
    """`requests` come newest first, and the file has them oldest first. Raises if it can hold none."""
    signature, left_out, warnings = with_state(analysis.signature, state), Counter[str](), []
    fitting = _fitting(requests, signature, left_out)
    if form == "turns":
        chosen = _within_limit_as_turns(fitting, most_bytes)
        arrays = {f"turn_{n}/{name}": each for n, feeds in enumerate(chosen[::-1]) for name, each in feeds.items()}
    else:
        axes = {} if _has_rows_twice(signature) else row_axes(analysis, signature).inputs
        # As in a batch, a model with state is never padded.
        group, padding = _largest_group(fitting, axes, None if state else analysis.padding)
        left_out["they cannot be stacked with the others; ask for turns to get all"] += len(fitting) - len(group)
        chosen = _within_limit_as_rows(fitting := group, axes, most_bytes)
        arrays = _stacked(chosen[::-1], axes, padding) if chosen else {}
        if len(chosen) > 1 and not has_independent_rows(analysis, signature):
            warnings.append("the model's rows may affect each other, so stacked requests may get other answers")
    left_out[_TOO_LARGE] += len(fitting) - len(chosen)
    warnings += [f"{n} of {len(requests)} requests are left out, since {why}" for why, n in left_out.items() if n]
    if not chosen:
        raise Conflict("kept_requests_unusable", ". ".join(warnings))
    return Npz(write_npz(arrays), len(chosen), warnings)


def _fitting(requests: list[Feeds], signature: Signature, left_out: Counter[str]) -> list[Feeds]:
    """Converts the requests as a prediction would, without the inputs that this version lacks."""
    fitting = []
    for request in requests:
        try:
            feeds = feeds_from_arrays({n: v for n, v in request.items() if n in signature.input_by_name}, signature)
        except ServiceError as error:
            # Only the code, since the message may quote a value.
            left_out[f"they do not fit this version's inputs ({error.code}); name the version that answered them"] += 1
            continue
        if not feeds:
            left_out["they have no input of this version; name the version that answered them"] += 1
        elif any(text.endswith("\0") for each in feeds.values() if each.dtype.hasobject for text in each.flat):
            left_out["they end a string with NUL, which npz drops"] += 1
        else:
            fitting.append(feeds)
    return fitting


def _has_rows_twice(signature: Signature) -> bool:
    """Whether the first axis also sizes another, as in [N, N], so that stacking would give no valid input."""
    shapes = (spec.shape for spec in signature.inputs if spec.shape)
    return any(isinstance(first, str) and first in others for first, *others in shapes)


def _largest_group(
    requests: list[Feeds], axes: Mapping[str, int], padding: Padding | None
) -> tuple[list[Feeds], Padding | None]:
    """Returns the most requests that can be stacked, and the padding that they need."""
    groups = defaultdict[tuple[bool, Hashable], list[Feeds]](list)
    for index, feeds in enumerate(requests):
        key, is_padded = None, False
        if count_rows(feeds, axes):
            is_padded = padding is not None and is_paddable(feeds, padding)
            shared = sorted(feeds.keys() - axes.keys())
            if (sizes := group_key(feeds, {} if is_padded else axes, shared)) is not None:
                key = (sizes, *shared)
        groups[is_padded, key or index].append(feeds)
    (is_padded, _), group = max(groups.items(), key=lambda item: len(item[1]), default=((False, 0), []))
    return group, padding if is_padded else None


def _stacked(requests: list[Feeds], axes: Mapping[str, int], padding: Padding | None) -> Feeds:
    if padding is not None:
        longest = max(length_of(feeds, padding) for feeds in requests)
        requests = [pad(feeds, padding, longest) for feeds in requests]
    return stack(requests, axes)


def _within_limit_as_turns(requests: list[Feeds], most_bytes: int) -> list[Feeds]:
    chosen, total, arrays = [], 0, 0
    for feeds in requests:
        size = sum(_overhead(name) + _stored_bytes(value) for name, value in feeds.items())
        if total + size <= most_bytes and arrays + len(feeds) <= _MOST_ARRAYS_OF_TURNS:
            chosen.append(feeds)
            total, arrays = total + size, arrays + len(feeds)
    return chosen


def _within_limit_as_rows(requests: list[Feeds], axes: Mapping[str, int], most_bytes: int) -> list[Feeds]:
    """Every row of an input takes as much as its widest, since lengths and strings are padded."""
    chosen, rows, widest = [], 0, Counter[str]()
    for feeds in requests:
        own_rows = count_rows(feeds, axes) or 1
        wider = widest | Counter({name: -(-_stored_bytes(feeds[name]) // own_rows) for name in axes})
        rest = sum(_overhead(name) + (name not in axes) * _stored_bytes(value) for name, value in feeds.items())
        if (rows + own_rows) * wider.total() + rest <= most_bytes:
            chosen.append(feeds)
            rows, widest = rows + own_rows, wider
    return chosen


def _overhead(name: str) -> int:
    return _ARRAY_BYTES + 2 * len(name.encode())


def _stored_bytes(value: Tensor) -> int:
    if value.dtype.hasobject:
        return value.size * _CHARACTER_BYTES * (max(map(len, value.flat), default=0) or 1)
    return widened(value).nbytes
