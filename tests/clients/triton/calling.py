"""tritonclient's four clients behind one blocking face, so that each test runs on all of them."""

import asyncio
import importlib
import inspect

import pytest
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

KINDS = ("http", "http.aio", "grpc", "grpc.aio")


class Client:
    def __init__(self, kind, server):
        self.is_grpc = kind.startswith("grpc")
        self.module = importlib.import_module(f"tritonclient.{kind}")
        self._loop = asyncio.new_event_loop()
        address = server.grpc_address if self.is_grpc else f"127.0.0.1:{server.port}"
        self.real = self._call(self.module.InferenceServerClient, address)

    def __getattr__(self, method):
        return lambda *arguments, **options: self._call(getattr(self.real, method), *arguments, **options)

    def _call(self, function, *arguments, **options):
        async def call():
            result = function(*arguments, **options)
            return await result if inspect.isawaitable(result) else result

        return plain(self._loop.run_until_complete(call()))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
        self._loop.close()

    def inputs(self, arrays, **options):
        return inputs_of(self.module, arrays, **options)

    def refused(self, http_status, grpc_status, method, *arguments, **options):
        """Checks the status, and gives the message."""
        with pytest.raises(InferenceServerException) as caught:
            getattr(self, method)(*arguments, **options)
        expected = f"StatusCode.{grpc_status}" if self.is_grpc else str(http_status)
        assert caught.value.status() == expected, caught.value
        return caught.value.message()


def inputs_of(module, arrays, **options):
    inputs = []
    for name, array in arrays.items():
        inputs.append(module.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array, **options)
    return inputs


def plain(reply):
    """gRPC's messages in the form of HTTP's replies, though 64-bit integers become text."""
    if not isinstance(reply, Message):
        return reply
    return MessageToDict(reply, preserving_proto_field_name=True, always_print_fields_with_no_presence=True)
