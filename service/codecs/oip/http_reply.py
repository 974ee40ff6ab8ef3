"""An inference's result as an HTTP body: a JSON object, and after it the tensors that travel as binary data."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import orjson

from service.codecs.oip.infer import InferHeader, InferResult
from service.codecs.oip.tensors import datatype_of, raw_bytes, raw_rows
from service.codecs.outputs import dump_strictly
from service.codecs.strings import require_text
from service.core.errors import NotAcceptable, quote
from service.core.tensors import Tensor, Value, widened

# A NUL marks a place in a template, since JSON text never holds one.
_ID_PLACE, _DATA_PLACE = orjson.Fragment(b"\0"), orjson.Fragment(b"[\0]")


def write_body(header: InferHeader, identity: str, result: InferResult) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if binary data follows."""
    raw = {name: raw_bytes(array) for name, array in result.outputs.items() if header.is_binary(name)}
    for wanted in header.outputs:
        if wanted.classes and wanted.name in result.outputs and wanted.name not in raw:
            _require_utf8(wanted.name, result.outputs[wanted.name])
    text = dump_strictly(partial(_document, identity, result, raw))
    return (b"".join([text, *raw.values()]), len(text)) if raw else (text, None)


def write_bodies(
    header: InferHeader, identities: Sequence[str], first: InferResult, stacked: Mapping[str, Tensor]
) -> tuple[list[bytes], int] | None:
    """Returns what `write_body` gives for each id, and the length of the binary data in each.

    The results are like `first`, and each has one row of `stacked` as its values. Gives None if one needs escapes.
    """
    raw = {name: raw_rows(array) for name, array in stacked.items() if header.is_binary(name)}
    texts = [
        orjson.dumps(np.ascontiguousarray(widened(array)), option=orjson.OPT_SERIALIZE_NUMPY)
        for name, array in stacked.items()
        if name not in raw
    ]
    if any(b"null" in text for text in texts) or not "".join(identities).isascii():
        return None
    first_raw = {name: rows[0] for name, rows in raw.items()}
    text = orjson.dumps(_document(_ID_PLACE, first, first_raw, lambda _: _DATA_PLACE))
    template = text.replace(b"%", b"%%").replace(b"\0", b"%b") + b"%b" * len(raw)
    rows = zip(map(orjson.dumps, identities), *(text[2:-2].split(b"],[") for text in texts), *raw.values(), strict=True)
    return [template % row for row in rows], sum(map(len, first_raw.values()))


def _document(
    identity: object, result: InferResult, raw: Mapping[str, bytes], convert: Callable[[Value], Any]
) -> dict[str, Any]:
    outputs = []
    for name, array in result.outputs.items():
        output: dict[str, Any] = {"name": name, "datatype": datatype_of(array), "shape": array.shape}
        if name in raw:
            output["parameters"] = {"binary_data_size": len(raw[name])}
        else:
            if array.dtype.hasobject:
                require_text(name, array)
            output["data"] = convert(array.ravel())
        outputs.append(output)
    return {
        # KServe's client needs an id, even an empty one.
        "id": identity,
        "model_name": result.model,
        "model_version": str(result.version),
        "parameters": result.parameters,
        "outputs": outputs,
    }


def _require_utf8(name: str, classes: Tensor) -> None:
    try:
        for text in classes.flat:
            text.encode()
    except UnicodeEncodeError:
        raise NotAcceptable(
            "not_acceptable",
            f"the label in {quote(text.encode(errors='surrogateescape'))} of output {quote(name)} is not UTF-8, "
            "which JSON cannot hold; ask for binary data, or save the model's label file as UTF-8",
        ) from None
