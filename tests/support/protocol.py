"""The Open Inference Protocol over HTTP, written out by hand, for requests that no real client would send."""

import json

import numpy as np

JSON_LENGTH = "Inference-Header-Content-Length"


def tensor(name, datatype, array):
    array = np.asarray(array)
    return {"name": name, "datatype": datatype, "shape": list(array.shape), "data": array.ravel().tolist()}


def binary_input(name, datatype, shape, size):
    return {"name": name, "datatype": datatype, "shape": list(shape), "parameters": {"binary_data_size": size}}


def infer(server, model, *inputs, data=None, headers=None, **fields):
    """`model` may end in /versions/N. `data` follows the JSON."""
    text = json.dumps({"inputs": inputs, **fields}).encode()
    sent = {"Accept-Encoding": "identity"} | ({} if data is None else {JSON_LENGTH: str(len(text))}) | (headers or {})
    return server.http.post(f"/v2/models/{model}/infer", content=text + (data or b""), headers=sent)


def outputs_of(reply):
    """By name. The bytes of a binary output are under "raw"."""
    assert reply.status_code == 200, reply.text
    position = int(reply.headers.get(JSON_LENGTH, len(reply.content)))
    outputs = json.loads(reply.content[:position])["outputs"]
    for output in outputs:
        if (size := output.get("parameters", {}).get("binary_data_size")) is not None:
            output["raw"], position = reply.content[position : position + size], position + size
    assert position == len(reply.content)
    return {output["name"]: output for output in outputs}
