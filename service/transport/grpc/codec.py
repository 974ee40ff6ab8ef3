"""ModelInferRequest and ModelInferResponse, to and from the forms that both transports share."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from service.codecs.oip.header_cache import HeaderCache
from service.codecs.oip.infer import InferHeader, InferRequest, InferResult, WantedOutput, refuse_shared_memory
from service.codecs.oip.schema import message
from service.codecs.oip.tensors import InferInput, datatype_of, raw_bytes, raw_rows
from service.codecs.sequence import SequenceStep
from service.core.errors import Invalid, TooLarge, Unreadable, quote
from service.core.tensors import Tensor
from service.protocols.refused_turns import named_step
from service.transport.grpc.rpc import parsed

_Request, _Outline, _Envelope = (message(f"ModelInfer{part}") for part in ("Request", "Outline", "Envelope"))
_Response, _StreamResponse = message("ModelInferResponse"), message("ModelStreamInferResponse")

_MOST_ENTRIES = 2**16
_MOST_ENVELOPE_BYTES = 2**16
# The tag of one of the fields 1 to 4, and its length.
_ENVELOPE_FIELD = re.compile(rb"[\x0a\x12\x1a\x22]([\x80-\xff]{0,2}[\x00-\x7f])")
_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}


def structured_bytes(body: bytes) -> int:
    """Returns the size of a request without its raw contents. That part becomes many small objects when parsed."""
    outline = parsed(_Outline, body)
    lists = (outline.parameters, outline.inputs, outline.outputs)
    if sum(map(len, lists)) > _MOST_ENTRIES:
        raise TooLarge(
            "body_too_large", f"the request has over {_MOST_ENTRIES} inputs, outputs and parameters; send fewer"
        )
    return sum(len(entry) for entries in lists for entry in entries)


def parse_request(body: bytes) -> Any:
    return parsed(_Request, body)


def envelope_of(start: bytes) -> Any:
    """Returns the model, id and parameters from the start of a request, where protobuf's writers put them."""
    end, limit = 0, min(len(start), _MOST_ENVELOPE_BYTES)
    while (field := _ENVELOPE_FIELD.match(start, end)) is not None:
        length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(field[1]))
        if field.end() + length > limit:
            break
        end = field.end() + length
    try:
        return parsed(_Envelope, start[:end])
    except Unreadable:
        return _Envelope()


def turn_of(envelope: Any) -> tuple[str, SequenceStep] | None:
    parameters = plain(envelope.parameters)
    step = named_step(parameters.get("sequence_id"), parameters.get("sequence_start"))
    return None if step is None else (envelope.model_name, step)


def refused_envelope(body: bytes) -> Any:
    """Like `envelope_of`, but in a whole request it finds the fields in any order."""
    with suppress(Unreadable):
        if sum(map(len, parsed(_Outline, body).parameters)) <= _MOST_ENVELOPE_BYTES:
            return parsed(_Envelope, body)
    return envelope_of(body)


def read_request(request: Any) -> InferRequest:
    return _read(request, request.raw_input_contents)


def _read(request: Any, raw: Sequence[bytes]) -> InferRequest:
    tensors = request.inputs
    if raw and len(raw) != len(tensors):
        raise Invalid(
            "invalid_request",
            f"the request has {len(tensors)} inputs and {len(raw)} raw_input_contents; "
            "send one for each input, in the same order, or none",
        )
    inputs = [_input(tensor, raw[index] if raw else None) for index, tensor in enumerate(tensors)]
    outputs = [WantedOutput.of(output.name, plain(output.parameters)) for output in request.outputs]
    header = InferHeader.of(request.model_name, request.model_version, plain(request.parameters), inputs, outputs)
    return header, request.id, [given.data for given in inputs]


class RequestReader:
    """Equals `read_request`, but reads a repeated header of raw contents only once. Used on the event loop only."""

    def __init__(self) -> None:
        self._headers = HeaderCache[InferHeader]()

    def read(self, request: Any) -> InferRequest:
        """The message is left without its id and raw contents."""
        contents = request.raw_input_contents
        if not 0 < len(contents) == len(request.inputs):
            return read_request(request)
        raw, identity, request.id = contents[:], request.id, ""
        request.ClearField("raw_input_contents")
        key = request.SerializeToString()
        if (header := self._headers.get(key)) is None:
            header = _read(request, raw)[0]
            if header.sequence is None:
                self._headers.remember(key, len(key), header)
        return header, identity, raw


def write_response(identity: str, result: InferResult | str, in_stream: bool) -> bytes:
    """A string as `result` is sent as a stream's error message."""
    sent, response = _new_response(in_stream)
    response.id = identity
    if isinstance(result, str):
        sent.error_message = result
    else:
        _fill(response, result)
    encoded: bytes = sent.SerializeToString()
    return encoded


def write_responses(
    identities: Sequence[str], first: InferResult, stacked: Mapping[str, Tensor], in_stream: bool
) -> list[bytes]:
    """Returns what `write_response` gives for results like `first`, each with one row of `stacked` as its values."""
    sent, response = _new_response(in_stream)
    _fill(response, first)
    contents, encoded = response.raw_output_contents, []
    for identity, *raw in zip(identities, *map(raw_rows, stacked.values()), strict=True):
        response.id, contents[:] = identity, raw
        encoded.append(sent.SerializeToString())
    return encoded


def with_parameters(encoded: bytes, headers: Sequence[tuple[str, str]], in_stream: bool) -> bytes:
    """Adds headers to an encoded response as its parameters. protobuf merges messages that follow each other."""
    if not headers:
        return encoded
    sent, response = _new_response(in_stream)
    for name, text in headers:
        response.parameters[name.removeprefix("x-").replace("-", "_")].string_param = text
    added: bytes = sent.SerializeToString()
    return encoded + added


def plain(parameters: Any) -> dict[str, Any]:
    """Converts protobuf parameters to a dict, leaving out those without a value."""
    if not parameters:
        return {}
    return {key: value for key, parameter in parameters.items() for _, value in parameter.ListFields()}


def _input(tensor: Any, raw: bytes | None) -> InferInput:
    name, datatype = tensor.name, tensor.datatype
    refuse_shared_memory(tensor.parameters)
    filled = tensor.contents.ListFields()
    if not filled:
        return InferInput(name, datatype, tensor.shape[:], raw or b"")
    if raw is not None:
        raise Invalid("invalid_request", f"input {quote(name)} has both contents and raw_input_contents; keep one")
    for field, _ in filled:
        if field.name != (wanted := _CONTENTS.get(datatype, "raw_input_contents")):
            raise Invalid(
                "invalid_value", f"input {quote(name)} is {quote(datatype)} but has {field.name}; send {wanted}"
            )
    return InferInput(name, datatype, tensor.shape[:], filled[0][1][:])


def _new_response(in_stream: bool) -> tuple[Any, Any]:
    """Returns the message to send, and the ModelInferResponse that it is or holds."""
    if not in_stream:
        return (response := _Response()), response
    wrapper = _StreamResponse()
    # Every request gets exactly one response.
    wrapper.infer_response.parameters["triton_final_response"].bool_param = True
    return wrapper, wrapper.infer_response


def _fill(response: Any, result: InferResult) -> None:
    response.model_name, response.model_version = result.model, str(result.version)
    for key, text in result.parameters.items():
        response.parameters[key].string_param = text
    for name, array in result.outputs.items():
        response.outputs.add(name=name, datatype=datatype_of(array), shape=array.shape)
        response.raw_output_contents.append(raw_bytes(array))
