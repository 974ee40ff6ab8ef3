"""Bare gRPC calls, for the messages that a real client would refuse to send."""

import grpc
import numpy as np
import pytest

from service.codecs.oip.schema import HEALTH_PACKAGE, INFERENCE_SERVICE, message
from tests.support.server import PATIENCE_SECONDS

# A connection for each channel, and no proxy.
_OPTIONS = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]


class Calls:
    def __init__(self, server, credentials=None, options=()):
        address, options = server.grpc_address, [*_OPTIONS, *options]
        if credentials:
            self.channel = grpc.secure_channel(address, credentials, options)
        else:
            self.channel = grpc.insecure_channel(address, options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()

    def method(self, name):
        return self.channel.unary_unary(
            f"/{INFERENCE_SERVICE}/{name}", _serialized, message(f"{name}Response").FromString
        )

    def call(self, name, metadata=(), /, **fields):
        return self.method(name)(message(f"{name}Request")(**fields), metadata=metadata, timeout=PATIENCE_SECONDS)

    def infer(self, request, **options):
        return values_of(self.method("ModelInfer")(request, **{"timeout": PATIENCE_SECONDS, **options}))

    def stream(self, requests, **options):
        path, response = f"/{INFERENCE_SERVICE}/ModelStreamInfer", message("ModelStreamInferResponse")
        method = self.channel.stream_stream(path, _serialized, response.FromString)
        return method(requests, timeout=PATIENCE_SECONDS, **options)

    def health(self, name, service=""):
        """The statuses, by name, as they come."""
        request, response = (message(f"HealthCheck{side}", HEALTH_PACKAGE) for side in ("Request", "Response"))
        method = self.channel.unary_stream(f"/{HEALTH_PACKAGE}.Health/{name}", _serialized, response.FromString)
        # The numbers of the specification.
        names = {1: "SERVING", 2: "NOT_SERVING", 3: "SERVICE_UNKNOWN"}
        return (names[reply.status] for reply in method(request(service=service), timeout=PATIENCE_SECONDS))


def _serialized(request):
    return request if isinstance(request, bytes) else request.SerializeToString()


def request_for(model, values=(1,), **fields):
    """For a model with one input of floats, `x`."""
    tensor = {"name": "x", "datatype": "FP32", "shape": [len(values)]}
    fields = {"inputs": [tensor], "raw_input_contents": [np.float32(values).tobytes()], **fields}
    return message("ModelInferRequest")(model_name=model, **fields)


def values_of(response):
    return np.frombuffer(response.raw_output_contents[0], np.float32).tolist()


def refused(status, code, function, *arguments, **options):
    """Checks the form of an error, and gives its message."""
    with pytest.raises(grpc.RpcError) as caught:
        function(*arguments, **options)
    error = caught.value
    assert (error.code().name, dict(error.trailing_metadata()).get("error-code")) == (status, code), error
    return error.details()
