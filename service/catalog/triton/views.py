"""A version's metadata and configuration, as the protocol's JSON."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from service.catalog.triton.configuration import BACKEND, MODEL_FILE, PLATFORM
from service.codecs.oip.classification import as_tensor_spec, class_properties
from service.codecs.oip.datatypes import DATATYPES, DTYPES, config_datatype, is_carried
from service.core.settings import Settings
from service.core.tensors import Spec
from service.scheduling.planning import Planner
from service.schemas.analysis import Analysis
from service.schemas.triton_config import TritonConfig


@dataclass(frozen=True)
class StatedView:
    """For a Python model or an ensemble, of which nothing is known but its configuration."""

    name: str
    triton_config: TritonConfig

    def metadata(self, versions: Iterable[int]) -> dict[str, Any]:
        stated = self.triton_config

        def tensors(ports: Mapping[str, Any]) -> list[dict[str, Any]]:
            return [
                {"name": name, "datatype": DATATYPES[DTYPES[port["data_type"]]], "shape": stated.shapes(port)[0]}
                for name, port in ports.items()
            ]

        return {
            "name": self.name,
            "versions": [str(number) for number in sorted(versions)],
            "platform": stated.config.get("platform", stated.kind),
            "inputs": tensors(stated.listed_inputs),
            "outputs": tensors(stated.listed_outputs),
        }

    def config(self, default_policy: dict[str, Any]) -> dict[str, Any]:
        # Imported late, so that a server without Triton's configurations never loads protobuf.
        from service.codecs.oip.full_config import full_config

        return full_config(self.name, {"version_policy": default_policy, **self.triton_config.config})


@dataclass(frozen=True)
class View:
    """For an ONNX model."""

    name: str
    analysis: Analysis
    settings: Settings
    triton_config: TritonConfig

    def metadata(self, versions: Iterable[int]) -> dict[str, Any]:
        def tensors(specs: list[Spec], listed: Mapping[str, Any]) -> list[dict[str, Any]]:
            return [
                {"name": spec.name, "datatype": DATATYPES[spec.dtype], "shape": self._shape(spec, listed)}
                for spec in specs
            ]

        return {
            "name": self.name,
            "versions": [str(number) for number in sorted(versions)],
            "platform": PLATFORM,
            "inputs": tensors(self._inputs, self.triton_config.listed_inputs),
            "outputs": tensors(self._outputs, self.triton_config.listed_outputs),
            **({"properties": self._classes} if self._classes else {}),
        }

    def config(self, default_policy: dict[str, Any]) -> dict[str, Any]:
        """Returns the stated configuration, completed from the model and its settings."""
        stated, settings = self.triton_config.config, self.settings
        inputs, outputs = self.triton_config.listed_inputs, self.triton_config.listed_outputs
        config = {
            "version_policy": default_policy,
            "max_batch_size": settings.max_batch_rows if self._is_batched else 0,
            "default_model_filename": MODEL_FILE,
            **stated,
            "name": self.name,
            "platform": PLATFORM,
            "backend": BACKEND,
            "instance_group": [
                {"name": self.name, "kind": "KIND_AUTO", "count": 1, "gpus": [], **group}
                for group in stated.get("instance_group") or [self._instance_group()]
            ],
            "input": [
                {"format": "FORMAT_NONE", **self._port(spec, inputs), "optional": not spec.required}
                for spec in self._inputs
            ],
            "output": [{"label_filename": "", **self._port(spec, outputs)} for spec in self._outputs],
        }
        if self._classes:
            # tritonclient's metadata over gRPC has no `properties`.
            classes = {key: {"string_value": text} for key, text in self._classes.items()}
            config["parameters"] = stated.get("parameters", {}) | classes
        if settings.state or "sequence_batching" in stated:
            config.pop("dynamic_batching", None)
            states = [self._state(*pair) for pair in settings.state.items()]
            config["sequence_batching"] = stated.get("sequence_batching", {}) | {"state": states}
        elif self._is_batched and ("dynamic_batching" in stated or Planner(self.analysis, settings).merges):
            wait_ms = 0 if settings.max_wait_ms == "auto" else settings.max_wait_ms
            delay = {"max_queue_delay_microseconds": round(wait_ms * 1000)}
            config["dynamic_batching"] = stated.get("dynamic_batching", {}) | delay
        return config

    @cached_property
    def _inputs(self) -> list[Spec]:
        """Weights that are also inputs are left out unless they are listed, or clients would send them."""
        specs, listed = self.analysis.signature.input_by_name, self.triton_config.listed_inputs
        known = {*listed, *self.triton_config.batch_inputs, *(each.name for each in self.triton_config.controls)}
        names = [*listed, *(name for name, spec in specs.items() if name not in known and not spec.has_default)]
        return [specs[name] for name in names if name not in self.settings.state and is_carried(specs[name])]

    @cached_property
    def _outputs(self) -> list[Spec]:
        specs = self.analysis.signature.output_by_name
        names = self.triton_config.outputs or self.triton_config.in_order(
            name for name in specs if name not in self.settings.state.values()
        )
        return [as_tensor_spec(specs[name]) for name in names if is_carried(specs[name])]

    @cached_property
    def _classes(self) -> dict[str, str]:
        return class_properties(self.analysis.signature.output_by_name[spec.name] for spec in self._outputs)

    @cached_property
    def _is_batched(self) -> bool:
        if self.triton_config.is_batched is not None:
            return self.triton_config.is_batched
        axes = self.analysis.row_axes
        if axes is not None and any(axis for axis in (*axes.inputs.values(), *axes.outputs.values())):
            return False
        return bool(self._inputs) and all(spec.has_free_rows for spec in self._inputs + self._outputs)

    def _shape(self, spec: Spec, listed: Mapping[str, Any]) -> list[int]:
        if "dims" in listed.get(spec.name, {}):
            return self.triton_config.shapes(listed[spec.name])[0]
        # The protocol cannot say that a rank is unknown.
        return [-1] if spec.shape is None else [size if isinstance(size, int) else -1 for size in spec.shape]

    def _port(self, spec: Spec, listed: Mapping[str, Any]) -> dict[str, Any]:
        port = {**listed.get(spec.name, {}), "name": spec.name, "data_type": config_datatype(spec.dtype)}
        if "reshape" in port:
            port["reshape"] = {"shape": port["reshape"].get("shape", [])}
        return port | {"dims": self._shape(spec, listed)[int(self._is_batched) :]}

    def _state(self, input_name: str, output_name: str) -> dict[str, Any]:
        state: dict[str, Any] = {"input_name": input_name, "output_name": output_name}
        if is_carried(spec := self.analysis.signature.input_by_name[input_name]):
            state |= {key: value for key, value in self._port(spec, {}).items() if key != "name"}
        if (initial := self.triton_config.initial_states.get(input_name)) is not None:
            state["initial_state"] = [initial]
        return state

    def _instance_group(self) -> dict[str, Any]:
        sessions = self.settings.sessions
        count = sessions if isinstance(sessions, int) and self.settings.device != "gpu" else 1
        return {"kind": f"KIND_{self.settings.device.upper()}", "count": count}
