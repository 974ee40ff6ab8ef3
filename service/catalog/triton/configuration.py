"""Translates a Triton model configuration into settings and a TritonConfig."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from service.catalog.triton.fields import check_fields
from service.catalog.triton.labels import read_labels
from service.codecs.oip.classification import as_tensor_spec
from service.codecs.oip.datatypes import DATATYPES, has_batch_axis
from service.core.errors import Conflict, Invalid, TooLarge, listing, quote, suggest
from service.core.settings import LARGEST_COUNT, LONGEST_WAIT_MS, Overrides
from service.core.state import check_state
from service.core.tensors import Signature, Spec, can_match
from service.runtime.devices import Hardware
from service.schemas.analysis import Analysis
from service.schemas.triton_config import Kind, TritonConfig
from service.store.records import TritonConfigRecord

PLATFORM, BACKEND = "onnxruntime_onnx", "onnxruntime"
CONFIG_FILE, MODEL_FILE, PYTHON_FILE = "config.pbtxt", "model.onnx", "model.py"
MOST_CONFIG_BYTES = 2**20
# The limit for all of a model's label files. They are kept in its record, which every change rewrites.
MOST_LABEL_BYTES = 2**22
# Triton's own default.
_DEFAULT_BATCH_SIZE = 4
_MOST_DIMENSIONS = 32
_MOST_INSTANCES = 256
_MOST_INITIAL_ELEMENTS = 2**26


@dataclass(frozen=True)
class Configuration:
    triton_config: TritonConfig = field(default_factory=TritonConfig)
    settings: Overrides = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def kind(self) -> Kind:
        return self.triton_config.kind

    @property
    def model_file(self) -> str:
        default = PYTHON_FILE if self.kind == "python" else MODEL_FILE
        return str(self.triton_config.config.get("default_model_filename", default))

    @property
    def label_files(self) -> dict[str, str]:
        return _label_files(self.triton_config)

    def triton_config_record(self, analysis: Analysis) -> TritonConfigRecord | None:
        """Returns the configuration to store. Raises if it does not fit the model, or Triton's answers would differ."""
        if (
            self.triton_config.config.get("optimization", {}).get("graph", {}).get("level") == 2
            and analysis.has_training_dropout
        ):
            raise _invalid(
                "`optimization.graph.level` 2 keeps the model's Dropout in training mode, which is optimized away here",
                "drop that level to serve the model without dropout",
            )
        if not self.triton_config.config:
            return None
        signature = analysis.signature
        triton_config = _completed(self.triton_config, signature)
        check_state(self.settings.get("state", {}), signature)
        for name, initial in triton_config.initial_states.items():
            _fitted_input(triton_config, {"name": name, "dims": initial["dims"]}, signature)
        outputs = {spec.name: as_tensor_spec(spec) for spec in signature.outputs}
        for name, port in triton_config.listed_outputs.items():
            _require_fit("output", port, outputs.get(name), outputs)
        inputs = [_fitted_input(triton_config, port, signature) for port in triton_config.listed_inputs.values()]
        return TritonConfigRecord.of(
            {**triton_config.config, **({"input": inputs} if inputs else {})}, triton_config.labels
        )


class Interpreter:
    def __init__(self, hardware: Hardware, default_device: str, provider: str) -> None:
        self._provider = provider
        self._hardware = hardware
        self._default_device = default_device

    def read(
        self,
        name: str,
        source: bytes | str,
        read_file: Callable[[str], bytes | None],
        *,
        is_in_repository: bool = False,
    ) -> Configuration:
        """Parses a config.pbtxt (bytes) or JSON (text). `read_file` returns a file beside it by name. It blocks.

        Only the operator's own repository may hold Python models and ensembles.
        """
        # Imported late, so that a server without Triton's configurations never loads protobuf.
        from service.codecs.oip import config_text

        if len(source) > MOST_CONFIG_BYTES:
            raise TooLarge("config_too_large", f"the configuration is over {MOST_CONFIG_BYTES} bytes; shorten it")
        parsed = config_text.parse_pbtxt(source) if isinstance(source, bytes) else config_text.parse_json(source)
        config, triton_config = parsed.config, TritonConfig(parsed.config)
        _require_served_backend(triton_config, is_in_repository)
        _require_sound_shapes(triton_config)
        warnings = check_fields(triton_config, parsed.ignored, self._default_device != "cpu")
        if config.get("name", name) != name:
            warnings.append(f"the configuration's 'name' is {quote(config['name'])}, but the model is {quote(name)}")
        settings, groups = _batching(triton_config, warnings), config.get("instance_group", [])
        if triton_config.kind == "onnx":
            settings |= self._placement(groups, warnings)
        elif triton_config.kind == "python":
            settings |= {"device": "cpu", "sessions": _count_instances(groups) or 1}
        labels, room = {}, MOST_LABEL_BYTES
        for output, file in _label_files(triton_config).items():
            if (content := read_file(file)) is None:
                raise _invalid(f"the label file {quote(file)} is missing", "add it, or drop `label_filename`")
            if (room := room - len(content)) < 0:
                raise TooLarge("config_too_large", f"the label files are over {MOST_LABEL_BYTES} bytes; shorten them")
            labels[output] = read_labels(file, content, warnings)
        return Configuration(TritonConfig(config, labels), settings, warnings)

    def _placement(self, groups: list[dict[str, Any]], warnings: list[str]) -> Overrides:
        if not groups:
            return {}
        _count_instances(groups)
        kinds = {group.get("kind", "KIND_AUTO") for group in groups}
        if "KIND_MODEL" in kinds:
            warnings.append("the configuration's KIND_MODEL has no equivalent here, and counts as KIND_AUTO")
        # A group without a count leaves the number of sessions to the server.
        on_cpu = [group for group in groups if group.get("kind") != "KIND_GPU"]
        sessions = sum(group.get("count", 1) for group in on_cpu) if any("count" in each for each in on_cpu) else None
        if kinds == {"KIND_CPU"}:
            return {"device": "cpu", "sessions": sessions}
        if self._default_device == "cpu":
            if "KIND_GPU" in kinds:
                warnings.append("the configuration's KIND_GPU is ignored, since the server's `device` is cpu")
            return {"device": None, "sessions": sessions}
        if kinds == {"KIND_GPU"} and (problem := self._hardware.problem(self._provider)) is not None:
            raise Conflict(
                "gpu_unavailable",
                f"`instance_group` asks for KIND_GPU, which --device cpu would overrule, and {problem}",
            )
        if {"KIND_CPU", "KIND_GPU"} <= kinds:
            warnings.append("`instance_group` mixes KIND_CPU and KIND_GPU; the CPU answers only when no GPU can")
        device = "gpu" if kinds == {"KIND_GPU"} else None
        return {"device": device, "sessions": sessions, "gpus": self._gpus(groups)}

    def _gpus(self, groups: list[dict[str, Any]]) -> list[int] | None:
        """Returns each session's GPU, with `count` sessions on each. None lets the workers divide the GPUs."""
        groups = [group for group in groups if group.get("kind") != "KIND_CPU"]
        is_one_on_each = len(groups) == 1 and "gpus" not in groups[0] and groups[0].get("count", 1) == 1
        if is_one_on_each or (found := self._hardware.chosen(self._provider)) is None:
            return None
        every = [gpu.id for gpu in found.usable]
        return [gpu for group in groups for gpu in group.get("gpus", every) for _ in range(group.get("count", 1))]


def _count_instances(groups: list[dict[str, Any]]) -> int:
    counts: list[int] = [group.get("count", 1) for group in groups]
    if min(counts, default=0) < 0 or sum(counts) > _MOST_INSTANCES:
        raise _invalid(f"`instance_group` has the counts {listing(counts)}", f"use 1 to {_MOST_INSTANCES} in all")
    return sum(counts)


def config_datatype(dtype: str) -> str:
    return "TYPE_STRING" if dtype == "string" else f"TYPE_{DATATYPES[dtype]}"


def _completed(triton_config: TritonConfig, signature: Signature) -> TritonConfig:
    """Adds a batch axis as Triton does when inputs and outputs are not both listed, and `dims` leave that axis out."""
    if triton_config.is_batched is not False or triton_config.is_complete or not has_batch_axis(signature):
        return triton_config
    specs = signature.input_by_name if triton_config.listed_inputs else signature.output_by_name
    for name, port in (triton_config.listed_inputs | triton_config.listed_outputs).items():
        rank = len(as_tensor_spec(specs[name]).shape or ()) if name in specs else 0
        if ("dims" in port or "reshape" in port) and len(triton_config.shapes(port)[1]) != rank - 1:
            return triton_config
    return TritonConfig({**triton_config.config, "max_batch_size": _DEFAULT_BATCH_SIZE}, triton_config.labels)


def _fitted_input(triton_config: TritonConfig, port: dict[str, Any], signature: Signature) -> dict[str, Any]:
    spec = _require_fit("input", port, signature.input_by_name.get(port.get("name", "")), signature.input_by_name)
    shape = triton_config.shapes(port)[1]
    # `dims` cannot be empty in Triton, so a scalar is written as [1].
    if spec.shape == () and shape == [1]:
        return port | {"reshape": {}}
    if spec.shape is None or not (port.get("dims") or "reshape" in port):
        return port
    if not can_match([None if size == -1 else size for size in shape], spec.shape):
        raise _invalid(
            f"the input {quote(spec.name)} is configured as {shape}, but the model takes {list(spec.shape)}",
            "correct its `dims`, which leave out the batch axis when `max_batch_size` is above 0",
        )
    return port


def _label_files(triton_config: TritonConfig) -> dict[str, str]:
    return {
        name: port["label_filename"] for name, port in triton_config.listed_outputs.items() if "label_filename" in port
    }


def _batching(triton_config: TritonConfig, warnings: list[str]) -> Overrides:
    config = triton_config.config
    rows, dynamic = config.get("max_batch_size", 0), config.get("dynamic_batching")
    settings: Overrides = {"max_batch_rows": rows} if rows else {}
    # Only the model can tell whether a configuration that Triton would complete has a batch axis.
    is_batched = triton_config.is_batched if rows or triton_config.is_complete else None
    # `auto`, never `force`: a configuration may allow merging, but only validation can show it safe.
    if is_batched is not None:
        settings["batching"] = "auto" if rows and (dynamic is not None or "sequence_batching" in config) else "off"
    if dynamic is not None and is_batched is False:
        warnings.append("the configuration's 'dynamic_batching' is ignored, since `max_batch_size` is 0")
    elif dynamic is not None:
        settings["max_wait_ms"] = dynamic.get("max_queue_delay_microseconds", 0) / 1000
        if settings["max_wait_ms"] > LONGEST_WAIT_MS:
            settings["max_wait_ms"] = LONGEST_WAIT_MS
            warnings.append(f"the configuration's 'max_queue_delay_microseconds' is cut to {LONGEST_WAIT_MS} ms")
        if requests := dynamic.get("default_queue_policy", {}).get("max_queue_size"):
            settings["max_queue_rows"] = min(requests * max(rows, 1), LARGEST_COUNT)
    if "sequence_batching" in config:
        if states := config["sequence_batching"].get("state"):
            settings["state"] = dict(map(_state_pair, states))
        else:
            warnings.append("the configuration's 'sequence_batching' has no `state`, so the model keeps no sequences")
    return settings


def _state_pair(state: Mapping[str, Any]) -> tuple[str, str]:
    name = state.get("input_name", "")
    if any("data_file" in initial for initial in state.get("initial_state", ())):
        raise _invalid(
            f"the state {quote(name)} starts from a `data_file`, and here a state starts as zeros",
            "use `zero_data`, and send the first value among the inputs of the first turn",
        )
    return name, state.get("output_name", "")


def _require_served_backend(triton_config: TritonConfig, is_in_repository: bool) -> None:
    config, kind = triton_config.config, triton_config.kind
    if kind != "onnx" and not is_in_repository:
        raise Invalid(
            "unsupported_backend",
            f"a load request takes only ONNX models, and this one is {quote(kind)}; put it in the --triton-repository",
        )
    if (kind == "ensemble") != ("ensemble_scheduling" in config):
        raise _invalid(
            'an ensemble needs both `platform: "ensemble"` and `ensemble_scheduling`', "state both or neither"
        )
    for key, ours in (("backend", BACKEND), ("platform", PLATFORM)):
        if kind == "onnx" and config.get(key, ours) != ours:
            raise Invalid(
                "unsupported_backend",
                f"the model's {key} is {quote(config[key])}, and only {quote(ours)}, Python models and ensembles "
                "are served; export it to ONNX",
            )


def _require_sound_shapes(triton_config: TritonConfig) -> None:
    if triton_config.config.get("max_batch_size", 0) < 0:
        raise _invalid("`max_batch_size` is negative", "use 0 for a model without a batch axis")
    for name, initial in triton_config.initial_states.items():
        if math.prod(filter(None, initial["dims"])) > _MOST_INITIAL_ELEMENTS:
            raise _invalid(f"the state {quote(name)} starts with over {_MOST_INITIAL_ELEMENTS} zeros", "shrink `dims`")
    for role, ports in (("input", triton_config.listed_inputs), ("output", triton_config.listed_outputs)):
        if len(ports) < len(triton_config.config.get(role, ())):
            raise _invalid(f"the configuration lists an {role} twice", "keep one of the two")
        for name, port in ports.items():
            outer, inner = triton_config.shapes(port)
            if min(outer + inner, default=0) < -1 or max(len(outer), len(inner)) > _MOST_DIMENSIONS:
                raise _invalid(
                    f"the {role} {quote(name)} has a shape that cannot be",
                    f"give up to {_MOST_DIMENSIONS} sizes, with -1 for a free one",
                )
            if _runs_of_elements(outer) != _runs_of_elements(inner):
                raise _invalid(
                    f"the {role} {quote(name)} cannot be reshaped between {outer} and {inner}",
                    "give `dims` and `reshape` the same number of elements around each -1",
                )


def _runs_of_elements(shape: list[int]) -> list[int]:
    """The number of elements before, between and after the free dimensions."""
    runs: list[list[int]] = [[]]
    for size in shape:
        if size == -1:
            runs.append([])
        else:
            runs[-1].append(size)
    return [math.prod(run) for run in runs]


def _require_fit(role: str, port: Mapping[str, Any], spec: Spec | None, known: Mapping[str, Spec]) -> Spec:
    name = port.get("name", "")
    if spec is None:
        raise _invalid(f"the configuration lists the {role} {quote(name)}, which the model lacks", suggest(name, known))
    if spec.dtype not in DATATYPES:
        raise _invalid(f"the {role} {quote(name)} is {spec.dtype}, which the protocol cannot carry", "do not list it")
    if (stated := port.get("data_type")) not in (None, actual := config_datatype(spec.dtype)):
        raise _invalid(f"the {role} {quote(name)} is configured as {stated}, but is {actual}", "correct `data_type`")
    return spec


def _invalid(cause: str, remedy: str) -> Invalid:
    return Invalid("invalid_config", f"{cause}; {remedy}")
