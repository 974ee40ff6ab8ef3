"""Translates a Triton model configuration into settings and a TritonConfig."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from service.catalog.triton.fields import check_fields
from service.catalog.triton.fit import fitted, require_sound_shapes
from service.catalog.triton.labels import read_labels
from service.catalog.triton.limits import MOST_CONFIG_BYTES, MOST_FILE_BYTES, invalid
from service.catalog.triton.scheduling import read_initial_states, scheduler_settings
from service.core.errors import Conflict, Invalid, TooLarge, listing, quote
from service.core.settings import Overrides
from service.core.state import check_state
from service.runtime.devices import Hardware
from service.schemas.analysis import Analysis
from service.schemas.triton_config import Kind, TritonConfig
from service.store.records import TritonConfigRecord

PLATFORM, BACKEND = "onnxruntime_onnx", "onnxruntime"
CONFIG_FILE, MODEL_FILE, PYTHON_FILE = "config.pbtxt", "model.onnx", "model.py"
_MOST_INSTANCES = 256
# By `optimization.graph.level`. Triton takes any other level as all.
_OPTIMIZATIONS = {-1: "basic", 1: "extended", 2: "none"}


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
    def files(self) -> dict[str, bytes]:
        """The label files and initial states, by their paths in the model's folder."""
        config = self.triton_config
        labels = {
            file: "".join(f"{label}\n" for label in config.labels[output]).encode(errors="surrogateescape")
            for output, file in _label_files(config).items()
        }
        return labels | {file: config.initial_data[name] for name, file in config.initial_files.items()}

    def triton_config_record(self, analysis: Analysis) -> TritonConfigRecord | None:
        """Returns the configuration to store for an ONNX model. Raises if it does not fit the model."""
        if not self.triton_config.config:
            return None
        check_state(self.settings.get("state", {}), analysis.signature)
        return TritonConfigRecord.of(fitted(self.triton_config, analysis.signature))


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
        config, triton_config = parsed.config, TritonConfig(parsed.config, is_in_repository=is_in_repository)
        _require_served_backend(triton_config)
        require_sound_shapes(triton_config)
        may_use_gpu = self._default_device != "cpu" and self._hardware.chosen(self._provider) is not None
        warnings = check_fields(triton_config, parsed.ignored, may_use_gpu)
        if config.get("name", name) != name:
            warnings.append(f"the configuration's 'name' is {quote(config['name'])}, but the model is {quote(name)}")
        settings, groups = scheduler_settings(triton_config, warnings), config.get("instance_group", [])
        if triton_config.kind == "onnx":
            settings |= self._placement(groups, warnings)
            if (level := config.get("optimization", {}).get("graph", {}).get("level")) is not None:
                settings["optimization"] = _OPTIMIZATIONS.get(level, "all")
            elif not is_in_repository:
                # The new version must not inherit the level of an earlier configuration.
                settings["optimization"] = None
        elif triton_config.kind == "python":
            settings |= {"device": "cpu", "sessions": _count_instances(groups) or 1}
        labels, room = {}, MOST_FILE_BYTES
        for output, file in _label_files(triton_config).items():
            if (content := read_file(file)) is None:
                raise invalid(f"the label file {quote(file)} is missing", "add it, or drop `label_filename`")
            if (room := room - len(content)) < 0:
                raise TooLarge("config_too_large", f"the label files are over {MOST_FILE_BYTES} bytes; shorten them")
            labels[output] = read_labels(file, content, warnings)
        initial_data = read_initial_states(triton_config, read_file)
        return Configuration(replace(triton_config, labels=labels, initial_data=initial_data), settings, warnings)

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
        raise invalid(f"`instance_group` has the counts {listing(counts)}", f"use 1 to {_MOST_INSTANCES} in all")
    return sum(counts)


def _label_files(triton_config: TritonConfig) -> dict[str, str]:
    return {
        name: port["label_filename"] for name, port in triton_config.listed_outputs.items() if "label_filename" in port
    }


def _require_served_backend(triton_config: TritonConfig) -> None:
    config, kind = triton_config.config, triton_config.kind
    if kind != "onnx" and not triton_config.is_in_repository:
        raise Invalid(
            "unsupported_backend",
            f"a load request takes only ONNX models, and this one is {quote(kind)}; put it in the --triton-repository",
        )
    if (kind == "ensemble") != ("ensemble_scheduling" in config):
        raise invalid(
            'an ensemble needs both `platform: "ensemble"` and `ensemble_scheduling`', "state both or neither"
        )
    for key, ours in (("backend", BACKEND), ("platform", PLATFORM)):
        if kind == "onnx" and config.get(key, ours) != ours:
            raise Invalid(
                "unsupported_backend",
                f"the model's {key} is {quote(config[key])}, and only {quote(ours)}, Python models and ensembles "
                "are served; export it to ONNX",
            )
