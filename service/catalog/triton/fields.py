"""What becomes of each field of a Triton configuration: it is honoured, is harmless, or leaves the model out."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from service.core.errors import Invalid, quote
from service.schemas.triton_config import TritonConfig

_MOST_IGNORED_FIELDS = 100


class Harmless(NamedTuple):
    """No answer depends on the field, so the model is served with a warning."""

    why: str = "it changes only the speed"


class Refused(NamedTuple):
    """Answers would depend on the field, so the model is left out."""

    why: str


Treatment = Harmless | Refused | None
HONOURED, SPEED = None, Harmless()
_OTHER_BACKEND = Harmless("only another backend has such tensors")
_MONITORING = Harmless("it changes only Triton's metrics")


def _each(prefix: str, names: str, treatment: Treatment) -> dict[str, Treatment]:
    return {prefix + name: treatment for name in names.split()}


# A path covers all that is inside it. A test holds this table to every field of model_config.proto.
FIELDS: dict[str, Treatment] = {
    **_each("", "name platform backend version_policy max_batch_size default_model_filename", HONOURED),
    **_each("", "batch_input batch_output parameters", HONOURED),
    **_each("input.", "name data_type format dims reshape optional allow_ragged_batch", HONOURED),
    **_each("output.", "name data_type dims reshape label_filename", HONOURED),
    **_each("input.", "is_shape_tensor is_non_linear_format_io", _OTHER_BACKEND),
    **_each("output.", "is_shape_tensor is_non_linear_format_io", _OTHER_BACKEND),
    **_each("instance_group.", "name kind count gpus", HONOURED),
    **_each("instance_group.", "profile rate_limiter passive secondary_devices host_policy", SPEED),
    **_each("dynamic_batching.", "max_queue_delay_microseconds priority_levels default_priority_level", HONOURED),
    # A stream's replies always come in the order of its requests.
    **_each("dynamic_batching.", "default_queue_policy priority_queue_policy preserve_ordering", HONOURED),
    "dynamic_batching.preferred_batch_size": SPEED,
    **_each("sequence_batching.", "max_sequence_idle_microseconds control_input oldest.preserve_ordering", HONOURED),
    **_each("sequence_batching.", "direct.max_queue_delay_microseconds oldest.max_queue_delay_microseconds", HONOURED),
    **_each("sequence_batching.", "direct.minimum_slot_utilization oldest.preferred_batch_size", SPEED),
    "sequence_batching.oldest.max_candidate_sequences": SPEED,
    **_each("sequence_batching.state.", "input_name output_name data_type dims initial_state", HONOURED),
    **_each("sequence_batching.state.", "use_same_buffer_for_input_output use_growable_memory", SPEED),
    "sequence_batching.iterative_sequence": Refused("a request is never scheduled a second time"),
    **_each("ensemble_scheduling.step.", "model_name model_version input_map output_map", HONOURED),
    "ensemble_scheduling.step.model_namespace": Harmless("there is only one repository"),
    "ensemble_scheduling.max_inflight_requests": SPEED,
    "optimization.graph": HONOURED,
    **_each("optimization.", "priority cuda gather_kernel_buffer_threshold eager_batching", SPEED),
    **_each("optimization.", "input_pinned_memory output_pinned_memory", SPEED),
    "optimization.execution_accelerators": Harmless("the model runs in its own precision, on the server's provider"),
    **_each("", "model_warmup response_cache", SPEED),
    **_each("", "metric_tags model_metrics", _MONITORING),
    "model_operations": Harmless("no library is loaded, so a model that needs its operators is left out"),
    "model_transaction_policy.decoupled": Refused("decoupled models are not served"),
    "model_repository_agents": Refused("no agent is run to decrypt or replace the model's files"),
    "cc_model_filenames": Refused("every GPU runs the same file"),
    "runtime": Refused("no other backend library is loaded"),
}
# Triton's onnxruntime backend reads these keys of `parameters`, and no others. A Python model gets all of its own.
ONNX_PARAMETERS: dict[str, Treatment] = {
    **_each(
        "", "execution_mode intra_op_thread_count inter_op_thread_count enable_mem_arena enable_mem_pattern", SPEED
    ),
    **_each("", "memory.enable_memory_arena_shrinkage session.use_device_allocator_for_initializers", SPEED),
    **_each("", "cudnn_conv_algo_search gpu_mem_limit arena_extend_strategy do_copy_in_default_stream", SPEED),
}
# Triton refuses a field that it lacks, so no answer of a repository that it served depends on one.
_UNKNOWN_FIELD = Harmless("Triton has no such field")
_UNKNOWN_PARAMETER = Harmless("Triton does not read it either")


def check_fields(triton_config: TritonConfig, unknown: list[str], may_use_gpu: bool) -> list[str]:
    """Returns a warning for each field that is ignored. Raises for one that leaves the model out."""
    config, table = triton_config.config, FIELDS | _exceptions(triton_config, may_use_gpu)
    found = dict(_treatments(config, "", table)) | dict.fromkeys(unknown, _UNKNOWN_FIELD)
    if triton_config.kind == "onnx":
        # The server itself shows a classifier's classes there.
        keys = (key for key in config.get("parameters", ()) if not key.endswith(".classes"))
        found |= {f"parameters.{key}": ONNX_PARAMETERS.get(key, _UNKNOWN_PARAMETER) for key in keys}
    for path, treatment in found.items():
        if isinstance(treatment, Refused):
            raise Invalid(
                "invalid_config",
                f"the configuration's {quote(path)} cannot be honoured, since {treatment.why}; "
                "drop it if the model is right without it",
            )
    ignored = [(path, treatment.why) for path, treatment in found.items() if treatment is not None]
    return [f"the configuration's {quote(path)} is ignored: {why}" for path, why in ignored[:_MOST_IGNORED_FIELDS]]


def _exceptions(triton_config: TritonConfig, may_use_gpu: bool) -> dict[str, Treatment]:
    """Fields that are otherwise refused, where they cannot change this model's answers."""
    config, found = triton_config.config, dict[str, Treatment]()
    if config.get("runtime") in ("libtriton_onnxruntime.so", "libtriton_python.so"):
        found["runtime"] = HONOURED
    agents = config.get("model_repository_agents", {}).get("agents", ())
    if all(agent.get("name") == "checksum" for agent in agents):
        found["model_repository_agents"] = Harmless("no agent is run, so the files' checksums are not compared")
    if set(config.get("cc_model_filenames", {}).values()) == {config.get("default_model_filename", "model.onnx")}:
        found["cc_model_filenames"] = Harmless("it names only the model's own file")
    if not may_use_gpu or {group.get("kind") for group in config.get("instance_group", ())} == {"KIND_CPU"}:
        found["cc_model_filenames"] = Harmless("the model runs on the CPU")
    if triton_config.kind == "python":
        found["dynamic_batching.preferred_batch_size"] = HONOURED
    if triton_config.kind == "onnx":
        one_reply = Harmless("an ONNX model runs once for each request, and gives one reply")
        found |= _each("", "model_transaction_policy.decoupled sequence_batching.iterative_sequence", one_reply)
    return found


def _treatments(
    message: Mapping[str, Any], prefix: str, table: Mapping[str, Treatment]
) -> Iterator[tuple[str, Treatment]]:
    for name, value in message.items():
        if (path := prefix + name) not in table:
            for inner in value if isinstance(value, list) else [value]:
                yield from _treatments(inner, f"{path}.", table)
        # An empty message, such as `response_cache {}`, asks for nothing.
        elif value:
            yield path, table[path]
