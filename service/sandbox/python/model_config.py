"""The `ModelConfig` that `auto_complete_config` fills in. It may add to config.pbtxt, but never contradict it."""

from __future__ import annotations

import json
from typing import Any

_REQUIRED = ("name", "data_type", "dims")


class ModelConfig:
    def __init__(self, model_config: str) -> None:
        # Models reach for it under this name.
        self._model_config: dict[str, Any] = json.loads(model_config)

    def __str__(self) -> str:
        return json.dumps(self._model_config)

    def as_dict(self) -> dict[str, Any]:
        return self._model_config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        stated = self._model_config["max_batch_size"]
        if max_batch_size < stated:
            raise ValueError(f"`max_batch_size` is {stated} in config.pbtxt, and cannot be lowered to {max_batch_size}")
        self._model_config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        if "sequence_batching" in self._model_config:
            raise ValueError("config.pbtxt has `sequence_batching`, so the model cannot have `dynamic_batching`")
        self._model_config.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, transaction_policy_dict: dict[str, Any]) -> None:
        _require_keys("the transaction policy", transaction_policy_dict, (), ("decoupled",))
        policy = self._model_config.setdefault("model_transaction_policy", {})
        _merge("the transaction policy", policy, transaction_policy_dict)

    def add_input(self, input: dict[str, Any]) -> None:
        self._add("input", input, ("optional",))

    def add_output(self, output: dict[str, Any]) -> None:
        self._add("output", output, ())

    def _add(self, role: str, port: dict[str, Any], optional: tuple[str, ...]) -> None:
        subject = f"the {role} {port.get('name', '')!r}"
        _require_keys(subject, port, _REQUIRED, optional)
        port = {**port, "dims": list(port["dims"])}
        for listed in self._model_config[role]:
            if listed["name"] == port["name"]:
                _merge(subject, listed, port)
                return
        self._model_config[role].append(port)


def _require_keys(subject: str, given: dict[str, Any], required: tuple[str, ...], optional: tuple[str, ...]) -> None:
    for key in required:
        if key not in given:
            raise ValueError(f"{subject} lacks {key!r}")
    for key in given:
        if key not in required + optional:
            raise ValueError(f"{subject} has {key!r}, and may only have {', '.join(required + optional)}")


def _merge(subject: str, stated: dict[str, Any], given: dict[str, Any]) -> None:
    for key, value in given.items():
        if stated.get(key, value) not in (value, [], "TYPE_INVALID"):
            raise ValueError(f"{subject} has the {key} {stated[key]} in config.pbtxt, but {value} in the model")
    stated.update(given)
