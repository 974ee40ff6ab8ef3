"""Checks the tensors of a Triton configuration against each other and against the ONNX model, and completes them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from service.catalog.triton.limits import invalid
from service.codecs.oip.classification import as_tensor_spec
from service.codecs.oip.datatypes import DATATYPES, config_datatype, has_batch_axis
from service.core.errors import quote, suggest
from service.core.tensors import Signature, Spec, can_match
from service.schemas.triton_config import TritonConfig

# Triton's own default.
_DEFAULT_BATCH_SIZE = 4
_MOST_DIMENSIONS = 32


def fitted(triton_config: TritonConfig, signature: Signature) -> TritonConfig:
    """Returns the configuration to serve the model with. Raises if the two contradict each other."""
    triton_config, inputs = _completed(triton_config, signature), signature.input_by_name
    for name, initial in triton_config.initial_states.items():
        # The type of zeros is the model's.
        port = initial if name in triton_config.initial_files else {"dims": initial["dims"]}
        _fitted_input(triton_config, port | {"name": name}, signature)
    for control in triton_config.controls:
        port = {"name": control.name, "data_type": config_datatype(control.dtype)}
        shape = _require_fit("control input", port, inputs.get(control.name), inputs).shape
        if shape and any(isinstance(size, int) and size != 1 for size in shape):
            raise invalid(
                f"the control input {quote(control.name)} has the shape {list(shape)}", "give it one value a row"
            )
    for name, stated in triton_config.batch_inputs.items():
        shape = _require_fit("batch input", {**stated, "name": name}, inputs.get(name), inputs).shape
        if shape is not None and len(shape) != (rank := 2 if stated.get("kind") == "BATCH_ITEM_SHAPE" else 1):
            raise invalid(
                f"the batch input {quote(name)} has the rank {rank}, but the model takes {list(shape)}",
                "correct its `kind`",
            )
    outputs = {spec.name: as_tensor_spec(spec) for spec in signature.outputs}
    for name, port in triton_config.listed_outputs.items():
        _require_fit("output", port, outputs.get(name), outputs)
    ports = [_fitted_input(triton_config, port, signature) for port in triton_config.listed_inputs.values()]
    return replace(triton_config, config={**triton_config.config, **({"input": ports} if ports else {})})


def require_sound_shapes(triton_config: TritonConfig) -> None:
    if triton_config.config.get("max_batch_size", 0) < 0:
        raise invalid("`max_batch_size` is negative", "use 0 for a model without a batch axis")
    for role, ports in (("input", triton_config.listed_inputs), ("output", triton_config.listed_outputs)):
        if len(ports) < len(triton_config.config.get(role, ())):
            raise invalid(f"the configuration lists an {role} twice", "keep one of the two")
        for name, port in ports.items():
            outer, inner = triton_config.shapes(port)
            if min(outer + inner, default=0) < -1 or max(len(outer), len(inner)) > _MOST_DIMENSIONS:
                raise invalid(
                    f"the {role} {quote(name)} has a shape that cannot be",
                    f"give up to {_MOST_DIMENSIONS} sizes, with -1 for a free one",
                )
            if _runs_of_elements(outer) != _runs_of_elements(inner):
                raise invalid(
                    f"the {role} {quote(name)} cannot be reshaped between {outer} and {inner}",
                    "give `dims` and `reshape` the same number of elements around each -1",
                )
    for stated in (*triton_config.batch_inputs.values(), *triton_config.batch_outputs.values()):
        _require_source(triton_config, stated)
    for name, stated in triton_config.batch_inputs.items():
        if stated.get("data_type") not in ("TYPE_INT32", "TYPE_FP32"):
            raise invalid(f"the batch input {quote(name)} has no valid `data_type`", "use TYPE_INT32 or TYPE_FP32")
    for name, stated in triton_config.batch_outputs.items():
        port, source = (
            triton_config.listed_outputs.get(name, {}),
            triton_config.listed_inputs[stated["source_input"][0]],
        )
        if "dims" not in port or -1 in triton_config.shapes(port)[1][len(triton_config.shapes(source)[1]) :]:
            raise invalid(
                f"the shape of the batch output {quote(name)} cannot be told",
                "list it in `output`, with `dims` that are -1 only on axes that its `source_input` has",
            )


def _require_source(triton_config: TritonConfig, stated: Mapping[str, Any]) -> None:
    sources = stated.get("source_input", ())
    if len(sources) != 1 or "dims" not in triton_config.listed_inputs.get(sources[0], ()):
        raise invalid(
            f"the `source_input` of {quote(stated['target_name'][0])} is not valid", "name one input that has `dims`"
        )


def _completed(triton_config: TritonConfig, signature: Signature) -> TritonConfig:
    """Adds a batch axis as Triton does when inputs and outputs are not both listed, and `dims` leave that axis out."""
    if triton_config.is_batched is not False or triton_config.is_complete or not has_batch_axis(signature):
        return triton_config
    specs = signature.input_by_name if triton_config.listed_inputs else signature.output_by_name
    for name, port in (triton_config.listed_inputs | triton_config.listed_outputs).items():
        rank = len(as_tensor_spec(specs[name]).shape or ()) if name in specs else 0
        if ("dims" in port or "reshape" in port) and len(triton_config.shapes(port)[1]) != rank - 1:
            return triton_config
    return replace(triton_config, config={**triton_config.config, "max_batch_size": _DEFAULT_BATCH_SIZE})


def _fitted_input(triton_config: TritonConfig, port: dict[str, Any], signature: Signature) -> dict[str, Any]:
    spec = _require_fit("input", port, signature.input_by_name.get(port.get("name", "")), signature.input_by_name)
    is_source = any(
        spec.name in each["source_input"]
        for each in (triton_config.batch_inputs | triton_config.batch_outputs).values()
    )
    if is_source and (not spec.required or spec.name in triton_config.supplied_inputs):
        raise invalid(f"the `source_input` {quote(spec.name)} need not be sent", "name an input that every request has")
    shape = triton_config.shapes(port)[1]
    if port.get("allow_ragged_batch"):
        if spec.shape is None or len(spec.shape) == 1:
            return port
        # Only a model that takes the input as one vector gets it flattened.
        port = {key: value for key, value in port.items() if key != "allow_ragged_batch"}
    # `dims` cannot be empty in Triton, so a scalar is written as [1].
    if spec.shape == () and set(shape) == {1}:
        return port | {"reshape": {}}
    if spec.shape is None or not (port.get("dims") or "reshape" in port):
        return port
    if not can_match([None if size == -1 else size for size in shape], spec.shape):
        raise invalid(
            f"the input {quote(spec.name)} is configured as {shape}, but the model takes {list(spec.shape)}",
            "correct its `dims`, which leave out the batch axis when `max_batch_size` is above 0",
        )
    return port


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
        raise invalid(f"the configuration lists the {role} {quote(name)}, which the model lacks", suggest(name, known))
    if spec.dtype not in DATATYPES:
        raise invalid(f"the {role} {quote(name)} is {spec.dtype}, which the protocol cannot carry", "do not list it")
    if (stated := port.get("data_type")) not in (None, actual := config_datatype(spec.dtype)):
        raise invalid(f"the {role} {quote(name)} is configured as {stated}, but is {actual}", "correct `data_type`")
    return spec
