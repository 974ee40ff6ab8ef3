import asyncio
from functools import partial

import grpc
import httpx
import numpy as np
import pytest
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig
from kserve.protocol.infer_type import RequestedOutput

from tests.clients.cases import BEST, ROWS, VALUES, assert_mirrored

# The client has no BF16, and sends FP16 only as bytes.
FORMS = [(datatype, "bytes") for datatype in VALUES if datatype != "BF16"]
FORMS += [(datatype, "list") for datatype in VALUES if datatype not in ("BF16", "FP16")]


@pytest.fixture(params=["rest", "grpc"])
def transport(request):
    return request.param


def call_on(server, transport, method, *arguments, **options):
    async def call():
        if transport == "grpc":
            async with InferenceGRPCClient(server.grpc_address) as client:
                return await getattr(client, method)(*arguments, **options)
        named = {"model_name": arguments[0].model_name} if method == "infer" else {}
        async with InferenceRESTClient(RESTConfig(protocol="v2")) as client:
            return await getattr(client, method)(server.url, *arguments, **named, **options)

    return asyncio.run(call())


@pytest.fixture
def call(server, transport):
    return partial(call_on, server, transport)


def tensor(name, datatype, array, form="list"):
    made = InferInput(name, list(array.shape), datatype)
    made.set_data_from_numpy(array, binary_data=form == "bytes")
    return made


def test_health(call):
    assert call("is_server_live") is True
    assert call("is_server_ready") is True
    assert call("is_model_ready", "plus") is True
    assert call("is_model_ready", "absent") is False


@pytest.mark.parametrize("rows", [2, 0])
@pytest.mark.parametrize(("datatype", "form"), FORMS)
def test_every_datatype(call, datatype, form, rows):
    sent = VALUES[datatype][:rows]
    reply = call("infer", InferRequest(f"mirror-{datatype}", [tensor("x", datatype, sent, form)]))
    assert_mirrored(reply.outputs[0].as_numpy(), sent)


@pytest.mark.parametrize("binary", [False, True])
def test_the_id_and_the_requested_outputs(call, binary):
    inputs = [tensor(name, "FP32", array) for name, array in ROWS.items()]
    wanted = [RequestedOutput("best", {"binary_data": binary})]
    reply = call("infer", InferRequest("scorer", inputs, request_id="k-1", request_outputs=wanted))
    assert (reply.model_name, reply.id) == ("scorer", "k-1")
    assert [(output.name, output.as_numpy().tolist()) for output in reply.outputs] == [("best", BEST.tolist())]


def test_a_shape_that_disagrees_with_the_data_is_named_in_the_clients_error(call, transport):
    request = InferRequest("mirror-FP32", [InferInput("x", [2, 3], "FP32", [1.0, 2.0])])
    kind, status = (grpc.RpcError, "INVALID_ARGUMENT") if transport == "grpc" else (httpx.HTTPStatusError, "422")
    with pytest.raises(kind, match=status) as caught:
        call("infer", request)
    assert "'x'" in str(caught.value)


def test_a_key(guarded, transport):
    request = InferRequest("plus", [tensor("x", "FP32", np.ones(1, np.float32))])
    with pytest.raises((grpc.RpcError, httpx.HTTPStatusError), match="predict_key"):
        call_on(guarded, transport, "infer", request)
    key = [("authorization", "Bearer to-predict")]
    reply = call_on(guarded, transport, "infer", request, headers=key if transport == "grpc" else dict(key))
    assert reply.outputs[0].as_numpy().tolist() == [3]
