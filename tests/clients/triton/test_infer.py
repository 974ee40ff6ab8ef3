import numpy as np
import pytest

from tests.clients.cases import BEST, ROWS, SCORES, VALUES, assert_mirrored
from tests.clients.triton.calling import Client, plain

ONE = {"x": np.ones(1, np.float32)}


@pytest.mark.parametrize("rows", [2, 0])
@pytest.mark.parametrize("datatype", VALUES)
def test_every_datatype_travels_as_bytes(client, datatype, rows):
    sent = VALUES[datatype][:rows]
    assert_mirrored(client.infer(f"mirror-{datatype}", client.inputs({"x": sent})).as_numpy("y"), sent)


# The client refuses to write BF16 as JSON.
@pytest.mark.parametrize("rows", [2, 0])
@pytest.mark.parametrize("datatype", [each for each in VALUES if each != "BF16"])
def test_every_datatype_travels_as_json(http_client, datatype, rows):
    sent = VALUES[datatype][:rows]
    inputs = http_client.inputs({"x": sent}, binary_data=False)
    outputs = [http_client.module.InferRequestedOutput("y", binary_data=False)]
    result = http_client.infer(f"mirror-{datatype}", inputs, outputs=outputs)
    assert "data" in result.get_output("y")
    assert_mirrored(result.as_numpy("y"), sent)


def test_json_and_bytes_mix_in_one_request(http_client):
    inputs = http_client.inputs({"a": ROWS["a"]}, binary_data=False) + http_client.inputs({"b": ROWS["b"]})
    wanted = http_client.module.InferRequestedOutput
    result = http_client.infer("scorer", inputs, outputs=[wanted("scores", binary_data=False), wanted("best")])
    np.testing.assert_allclose(result.as_numpy("scores"), SCORES, rtol=1e-5)
    assert result.as_numpy("best").tolist() == BEST.tolist()


def test_a_reply_has_the_id_the_version_and_only_the_requested_outputs(client):
    outputs = [client.module.InferRequestedOutput("best")]
    result = client.infer("scorer", client.inputs(ROWS)[::-1], outputs=outputs, request_id="r-7", priority=1)
    reply = plain(result.get_response())
    assert (reply["model_name"], reply["model_version"], reply["id"]) == ("scorer", "1", "r-7")
    assert [output["name"] for output in reply["outputs"]] == ["best"]
    assert result.as_numpy("best").tolist() == BEST.tolist()


@pytest.mark.parametrize(("version", "expected"), [("", 3), ("1", 2), ("2", 3)])
def test_a_version_can_be_named(client, version, expected):
    assert client.infer("plus", client.inputs(ONE), model_version=version).as_numpy("y").tolist() == [expected]


@pytest.mark.parametrize("algorithm", [None, "gzip", "deflate"])
def test_a_large_request_may_be_compressed(client, algorithm):
    # Past the 4 MB that gRPC allows by default.
    x = np.arange(1_200_000, dtype=np.float32).reshape(-1, 3) % 251
    sides = ["compression"] if client.is_grpc else ["request_compression", "response_compression"]
    options = {f"{side}_algorithm": algorithm for side in sides}
    assert np.array_equal(client.infer("mirror-FP32", client.inputs({"x": x}), **options).as_numpy("y"), x[:, ::-1])


def test_classification_gives_the_best_classes_of_each_row(client):
    outputs = [client.module.InferRequestedOutput("scores", class_count=2)]
    classes = client.infer("scorer", client.inputs(ROWS), outputs=outputs).as_numpy("scores")
    parts = np.array([[each.decode().split(":") for each in row] for row in classes], float)
    order = np.argsort(-SCORES)[:, :2]
    assert parts[..., 1].tolist() == order.tolist()
    np.testing.assert_allclose(parts[..., 0], np.take_along_axis(SCORES, order, 1), atol=1e-5)


@pytest.mark.parametrize("ids", [(7, 8), ("call-a", "call-b")])
def test_sequences_keep_their_own_state(client, ids):
    def turn(identity, value, **flags):
        inputs = client.inputs({"x": np.array([value], np.float32)})
        return client.infer("tally", inputs, sequence_id=identity, **flags).as_numpy("y").item()

    first, second = ids
    assert [turn(first, 1, sequence_start=True), turn(second, 10, sequence_start=True)] == [1, 10]
    assert [turn(first, 2), turn(second, 20, sequence_end=True), turn(first, 3, sequence_end=True)] == [3, 30, 6]
    assert "has ended" in client.refused(
        409, "FAILED_PRECONDITION", "infer", "tally", client.inputs(ONE), sequence_id=first
    )


def test_a_timeout_is_in_microseconds(client):
    # As milliseconds, it would outlast the model's wait for a batch, and be answered.
    message = client.refused(504, "DEADLINE_EXCEEDED", "infer", "patient", client.inputs(ONE), timeout=100_000)
    assert "deadline passed" in message


@pytest.mark.parametrize("shape", [[1, 3], [3, 3], [2**40, 3]])
@pytest.mark.parametrize("datatype", ["FP32", "BYTES"])
def test_a_shape_that_disagrees_with_the_bytes_is_the_clients_error(client, datatype, shape):
    (tensor,) = client.inputs({"x": VALUES[datatype]})
    tensor.set_shape(shape)
    assert "'x'" in client.refused(422, "INVALID_ARGUMENT", "infer", f"mirror-{datatype}", [tensor])


def test_wrong_names_and_datatypes_are_named(client):
    one = client.inputs(ONE)
    assert "'pluss'" in client.refused(404, "NOT_FOUND", "infer", "pluss", one)
    assert "9" in client.refused(404, "NOT_FOUND", "infer", "plus", one, model_version="9")
    assert "'b'" in client.refused(422, "INVALID_ARGUMENT", "infer", "scorer", client.inputs({"a": ROWS["a"]}))
    assert "FP32" in client.refused(422, "INVALID_ARGUMENT", "infer", "plus", client.inputs({"x": np.ones(1)}))
    unknown = [client.module.InferRequestedOutput("z")]
    assert "'z'" in client.refused(422, "INVALID_ARGUMENT", "infer", "plus", one, outputs=unknown)


def test_keys_guard_predictions_and_changes_but_not_health(kind, guarded):
    predicting, changing = ({"authorization": f"Bearer {key}"} for key in ("to-predict", "to-change"))
    with Client(kind, guarded) as client:
        one = client.inputs(ONE)
        assert client.is_server_live()
        assert client.is_server_ready()
        for call in [
            ("infer", "plus", one),
            ("get_model_metadata", "plus"),
            ("get_model_config", "plus"),
            ("get_inference_statistics", "plus"),
            ("get_model_repository_index",),
        ]:
            assert "predict_key" in client.refused(401, "UNAUTHENTICATED", *call)
            client.refused(401, "UNAUTHENTICATED", *call, headers={"authorization": "Bearer wrong"})
        assert client.infer("plus", one, headers=predicting).as_numpy("y").tolist() == [3]
        for method in ("unload_model", "load_model"):
            assert "admin key" in client.refused(403, "PERMISSION_DENIED", method, "plus", headers=predicting)
        client.load_model("plus", headers=changing)
