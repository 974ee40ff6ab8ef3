"""The configuration of a Python model or an ensemble as Triton shows it. Importing this imports protobuf."""

from collections.abc import Mapping
from typing import Any

from service.codecs.oip.config_text import with_defaults

_DEFAULT_IDLE_MICROSECONDS = 1_000_000


def full_config(name: str, stated: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the JSON that Triton's clients get, and that it gives to a Python model's `initialize`."""
    config: dict[str, Any] = {"version_policy": {"latest": {"num_versions": 1}}, **stated, "name": name}
    if "ensemble_scheduling" in config:
        return with_defaults({"model_transaction_policy": {}} | config)
    config.setdefault("default_model_filename", "model.py")
    pinned = {"input_pinned_memory": {"enable": True}, "output_pinned_memory": {"enable": True}}
    config["optimization"] = pinned | config.get("optimization", {})
    config["instance_group"] = [
        {"name": f"{name}_{index}", "count": 1, **group, "kind": group.get("kind", "KIND_CPU")}
        for index, group in enumerate(config.get("instance_group") or [{"name": name}])
    ]
    preferred = {"preferred_batch_size": [rows]} if (rows := config.get("max_batch_size")) else {}
    if "dynamic_batching" in config:
        config["dynamic_batching"] = preferred | config["dynamic_batching"]
    if "sequence_batching" in config:
        sequences = {"max_sequence_idle_microseconds": _DEFAULT_IDLE_MICROSECONDS, **config["sequence_batching"]}
        config["sequence_batching"] = sequences | (
            {"oldest": preferred | sequences["oldest"]} if "oldest" in sequences else {}
        )
    return with_defaults(config)
