import pytest
from google.protobuf import descriptor_pool, message_factory

from service.codecs.oip.schema import REFLECTION_PACKAGE, message
from tests.support.server import PATIENCE_SECONDS, Server
from tests.transport.grpc.calls import Calls, refused

KEY = [("authorization", "Bearer a-key-for-predictions")]
Request, Response = (message(f"ServerReflection{side}", REFLECTION_PACKAGE) for side in ("Request", "Response"))


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("reflection"), grpc_port=0, predict_key="a-key-for-predictions")
    with Calls(server) as opened:
        yield opened
    assert server.stop() == 0


def ask(calls, version="v1", metadata=KEY, **question):
    method = calls.channel.stream_stream(f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo")
    (reply,) = method(iter([Request(**question).SerializeToString()]), metadata=metadata, timeout=PATIENCE_SECONDS)
    return Response.FromString(reply)


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_a_client_can_call_with_what_it_has_learnt(calls, version):
    names = [each.name for each in ask(calls, version, list_services="").list_services_response.service]
    assert names == ["inference.GRPCInferenceService", "grpc.health.v1.Health", "grpc.reflection.v1.ServerReflection"]
    pool, symbol = descriptor_pool.DescriptorPool(), f"{names[0]}.ServerMetadata"
    for file in reversed(
        ask(calls, version, file_containing_symbol=symbol).file_descriptor_response.file_descriptor_proto
    ):
        pool.AddSerializedFile(file)
    kind = message_factory.GetMessageClass(pool.FindMethodByName(symbol).output_type)
    assert kind.FromString(calls.channel.unary_unary(f"/{names[0]}/ServerMetadata")(b"")).name == "ortserve"


@pytest.mark.parametrize(
    ("question", "code"),
    [
        ({"file_by_filename": "health.proto"}, 0),
        ({"all_extension_numbers_of_type": "inference.ModelConfig"}, 0),
        ({"file_by_filename": "../schema.py"}, 5),
        ({"file_containing_symbol": "inference.Absent\0"}, 5),
        ({"file_containing_extension": {"containing_type": "inference.ModelConfig"}}, 5),
        ({}, 3),
    ],
)
def test_each_question_gets_an_answer_or_a_status(calls, question, code):
    assert ask(calls, **question).error_response.error_code == code


def test_it_needs_the_key(calls):
    refused("UNAUTHENTICATED", "invalid_key", ask, calls, metadata=(), list_services="")
