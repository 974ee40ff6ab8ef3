"""Reads the schedulers of a Triton configuration: dynamic batching, its priorities, and sequences."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from service.catalog.triton.limits import MOST_FILE_BYTES, invalid
from service.codecs.oip.datatypes import DTYPES
from service.codecs.oip.initial_state import initial_tensor
from service.core.errors import TooLarge, quote
from service.core.settings import LARGEST_COUNT, LONGEST_WAIT_MS, Overrides
from service.schemas.triton_config import TritonConfig

_MOST_INITIAL_ELEMENTS = 2**26


def scheduler_settings(triton_config: TritonConfig, warnings: list[str]) -> Overrides:
    config, sequences = triton_config.config, triton_config.config.get("sequence_batching")
    rows, dynamic = config.get("max_batch_size", 0), config.get("dynamic_batching")
    settings: Overrides = {"max_batch_rows": rows} if rows else {}
    # Only the model can tell whether a configuration that Triton would complete has a batch axis.
    is_batched = triton_config.is_batched if rows or triton_config.is_complete else None
    # `auto`, never `force`: a configuration may allow merging, but only validation can show it safe.
    if is_batched is not None:
        settings["batching"] = "auto" if rows and (dynamic is not None or sequences is not None) else "off"
    if dynamic is not None:
        if (levels := dynamic.get("priority_levels")) and not 0 < dynamic.get("default_priority_level", 0) <= levels:
            warnings.append(
                f"the configuration's 'default_priority_level' is not from 1 to {levels}, so it is {levels}"
            )
        if is_batched is False:
            warnings.append("the configuration's 'dynamic_batching' merges nothing, since `max_batch_size` is 0")
        else:
            settings["max_wait_ms"] = _wait_ms(dynamic, warnings)
        requests = dynamic.get("default_queue_policy", {}).get("max_queue_size")
        if requests and "priority_levels" not in dynamic:
            settings["max_queue_rows"] = min(requests * max(rows, 1), LARGEST_COUNT)
    if sequences is not None:
        _require_sound_sequences(triton_config)
        # `direct` waits only while it has fewer sequences than `minimum_slot_utilization` asks for.
        direct = sequences.get("direct", {})
        if rows and (
            wait_ms := _wait_ms(
                direct if "minimum_slot_utilization" in direct else sequences.get("oldest", {}), warnings
            )
        ):
            settings["max_wait_ms"] = wait_ms
        if states := sequences.get("state"):
            settings["state"] = {state.get("input_name", ""): state.get("output_name", "") for state in states}
    return settings


def read_initial_states(triton_config: TritonConfig, read_file: Callable[[str], bytes | None]) -> dict[str, bytes]:
    """Returns the content of each `data_file`, by the state's input."""
    found, room = {}, MOST_FILE_BYTES
    for name, file in triton_config.initial_files.items():
        initial = triton_config.initial_states.get(name, {})
        if initial.get("data_type") not in DTYPES:
            raise invalid(f"the state {quote(name)} starts from a `data_file`", "give its `data_type` and fixed `dims`")
        if (content := read_file(file)) is None:
            raise invalid(f"the `data_file` {quote(file)} is missing", "add it, or use `zero_data`")
        if (room := room - len(content)) < 0:
            raise TooLarge("config_too_large", f"the initial states are over {MOST_FILE_BYTES} bytes; use `zero_data`")
        try:
            initial_tensor(content, DTYPES[initial["data_type"]], initial["dims"])
        except ValueError:
            cause = f"the `data_file` {quote(file)} does not hold {initial['dims']} values of {initial['data_type']}"
            raise invalid(cause, "write them as raw little-endian data") from None
        found[name] = content
    return found


def _wait_ms(strategy: Mapping[str, Any], warnings: list[str]) -> float:
    wait_ms: float = strategy.get("max_queue_delay_microseconds", 0) / 1000
    if wait_ms > LONGEST_WAIT_MS:
        warnings.append(f"the configuration's 'max_queue_delay_microseconds' is cut to {LONGEST_WAIT_MS} ms")
    return min(wait_ms, LONGEST_WAIT_MS)


def _require_sound_sequences(triton_config: TritonConfig) -> None:
    controls = triton_config.controls
    if min(len({each.name for each in controls}), len({each.kind for each in controls})) < len(controls):
        raise invalid("two of the `control_input` have the same name or kind", "keep one of the two")
    for name, initial in triton_config.initial_states.items():
        if math.prod(filter(None, initial["dims"])) > _MOST_INITIAL_ELEMENTS:
            raise invalid(f"the state {quote(name)} starts with over {_MOST_INITIAL_ELEMENTS} zeros", "shrink `dims`")
    for state in triton_config.states if triton_config.kind != "onnx" else ():
        if not all(state.get(key) for key in ("input_name", "output_name", "data_type", "dims")):
            raise invalid("a `state` is not complete", "give it `input_name`, `output_name`, `data_type` and `dims`")
