"""The inputs that the server fills in: a sequence's controls and first state, and a ragged batch's batch inputs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.models import parse
from tests.support.protocol import JSON_LENGTH, infer, outputs_of, tensor
from tests.support.server import Server, refusal, wait_until
from tests.support.triton import index, load, write

CONTROLS = """sequence_batching { %s control_input [
    { name: "s" control { kind: CONTROL_SEQUENCE_START fp32_false_true: [-1, 2.5] } },
    { name: "e" control { kind: CONTROL_SEQUENCE_END int32_false_true: [7, 8] } },
    { name: "r" control { kind: CONTROL_SEQUENCE_READY bool_false_true: [false, true] } },
    { name: "c" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_%s } } ] }"""
SUMMING = parse("g (float[N, M] x, float[N, K] h) => (float[N, K] hn) { hn = Add (x, h) }")
STATE = """max_batch_size: 2 sequence_batching { state { input_name: "h" output_name: "hn" data_type: TYPE_FP32 dims: -1
    initial_state { name: "first" data_type: TYPE_FP32 dims: 3 %s } } }"""
FIRST = np.float32([10, 20, 30]).tobytes()
PLAIN = parse("g (float[N, 1] x) => (float[N, 1] y) { y = Neg (x) }")
KINDS = {
    "ELEMENT_COUNT": [12],
    "ACCUMULATED_ELEMENT_COUNT": [12],
    "ACCUMULATED_ELEMENT_COUNT_WITH_ZERO": [0, 12],
    "MAX_ELEMENT_COUNT_AS_SHAPE": [0] * 12,
    "ITEM_SHAPE": [[3, 2], [3, 2]],
    "ITEM_SHAPE_FLATTEN": [3, 2, 3, 2],
}
RAGGED = """max_batch_size: 8 dynamic_batching { max_queue_delay_microseconds: 2000 }
    input { name: "x" data_type: TYPE_FP32 dims: [-1, 2] allow_ragged_batch: true }
    output [{ name: "y" data_type: TYPE_FP32 dims: [-1, 2] }, { name: "seen" }]
    batch_input { kind: BATCH_%s target_name: "n" data_type: TYPE_INT32 source_input: "x" }
    batch_output { target_name: "y" source_input: "x" }"""
RAGGED_TURNS = """max_batch_size: 8 input { name: "x" data_type: TYPE_FP32 dims: -1 allow_ragged_batch: true }
    sequence_batching { control_input { name: "s" control { fp32_false_true: [0, 1] } } }"""
X = tensor("x", "FP32", [[1]])


def echo(id_type, shape="[N, 1]"):
    inputs = {"x": "float", "s": "float", "e": "int32", "r": "bool", "c": id_type}
    taken, given = (", ".join(f"{t}{shape} {name}{end}" for name, t in inputs.items()) for end in ("", "_seen"))
    return parse(f"g ({taken}) => ({given}) {{ {' '.join(f'{name}_seen = Identity ({name})' for name in inputs)} }}")


def centring(kind):
    """Its values depend on all that is in the run, so requests must not share one."""
    shape = "[A, B]" if kind == "ITEM_SHAPE" else "[A]"
    return parse(f"""g (float[T] x, int32{shape} n) => (float[T] y, int32{shape} seen) {{
        mean = ReduceMean (x) y = Sub (x, mean) seen = Identity (n) }}""")


MODELS = {
    "direct": ("max_batch_size: 4 " + CONTROLS % ("direct {}", "UINT64"), echo("uint64")),
    "oldest": ("max_batch_size: 4 " + CONTROLS % ("oldest { max_candidate_sequences: 4 }", "INT32"), echo("int32")),
    "unbatched": (CONTROLS % ("", "STRING"), echo("string", "[1]")),
    "mistyped": (CONTROLS % ("", "INT64"), echo("int32")),
    "stateless": ("max_batch_size: 4 sequence_batching {}", PLAIN),
    "brief": ("sequence_batching { max_sequence_idle_microseconds: 1000 }", PLAIN),
    "plain": ("", PLAIN),
    "ragged-turns": (RAGGED_TURNS, parse("g (float[T] x, float[N, 1] s) => (float[N, 1] y) { y = Neg (s) }")),
    "zeros": (STATE % "zero_data: true", SUMMING),
    "from-file": (STATE % 'data_file: "first"', SUMMING),
    "short-file": (STATE % 'data_file: "short"', SUMMING),
    "outside": (STATE % 'data_file: "../../zeros/config.pbtxt"', SUMMING),
    **{kind: (RAGGED % kind, centring(kind)) for kind in KINDS},
}


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    for name, (config, model) in MODELS.items():
        states = {"initial_state/first": FIRST, "initial_state/short": FIRST[:8]}
        write(root / name, {"config.pbtxt": config, "1/model.onnx": model, **states})
    server = Server(tmp_path_factory.mktemp("triton"), "--triton-repository", root)
    yield server
    assert server.stop() == 0
    assert '"traceback"' not in server.log


def turn(server, name, identity, x=X, start=False, end=False):
    return infer(server, name, x, parameters={"sequence_id": identity, "sequence_start": start, "sequence_end": end})


@pytest.mark.parametrize(
    ("name", "identity", "shape"), [("direct", 2**64 - 1, [1, 1]), ("oldest", 5, [1, 1]), ("unbatched", "a", [1])]
)
def test_controls_tell_the_model_where_it_is(triton, name, identity, shape):
    x = tensor("x", "FP32", np.ones(shape))
    for start, end in ((True, False), (False, False), (False, True), (True, True)):
        outputs = outputs_of(turn(triton, name, identity, x, start, end))
        seen = [outputs[f"{control}_seen"] for control in "serc"]
        assert [each["data"] for each in seen] == [[2.5 if start else -1], [8 if end else 7], [True], [identity]]
        assert all(each["shape"] == shape for each in seen)
    refusal(turn(triton, name, identity, x), 409, "sequence_not_found")
    assert [each["name"] for each in triton.http.get(f"/v2/models/{name}").json()["inputs"]] == ["x"]
    assert len(triton.http.get(f"/v2/models/{name}/config").json()["sequence_batching"]["control_input"]) == 4


def test_predict_gets_the_controls_too(triton):
    outputs = triton.outputs("direct", [[1], [2]], sequence={"id": "12", "start": True, "end": True})
    assert (outputs["s_seen"], outputs["c_seen"]) == ([[2.5], [2.5]], [[12], [12]])
    assert "sequence" in refusal(triton.predict("direct", {"x": [[1]]}), 422, "missing_input")


@pytest.mark.parametrize("identity", [2**31, "a", "05"])
def test_an_id_that_its_control_cannot_hold_is_refused(triton, identity):
    assert "2147483647" in refusal(turn(triton, "oldest", identity, start=True), 422, "invalid_request")


def test_a_sequence_needs_no_state(triton):
    for start in (True, False):
        assert outputs_of(turn(triton, "stateless", 1, start=start))["y"]["data"] == [-1]
    assert "config.pbtxt" in refusal(turn(triton, "plain", 1, start=True), 422, "no_state")


def test_a_sequence_expires_when_its_configuration_says(triton):
    outputs_of(turn(triton, "brief", 1, start=True))
    wait_until(lambda: triton.events("sequence expired"), "the expiry")
    assert "0.001 s" in refusal(turn(triton, "brief", 1), 409, "sequence_not_found")


@pytest.mark.parametrize(("name", "first"), [("zeros", [1, 1, 1]), ("from-file", [11, 21, 31])])
def test_the_first_state_is_the_initial_state(triton, name, first):
    assert outputs_of(turn(triton, name, 1, start=True))["hn"]["data"] == first
    assert outputs_of(turn(triton, name, 1, end=True))["hn"]["data"] == [value + 1 for value in first]
    assert triton.outputs(name, [[1], [1]], sequence={"id": "a", "start": True})["hn"] == [first, first]


def test_a_load_request_may_bring_the_file(triton):
    files = {"config.pbtxt": MODELS["from-file"][0], "1/model.onnx": SUMMING, "initial_state/first": FIRST}
    load(triton, "sent", files).raise_for_status()
    config = triton.http.get("/v2/models/sent/config").json()
    load(triton, "sent", config=config | {"max_batch_size": 3}).raise_for_status()
    assert outputs_of(turn(triton, "sent", 1, start=True))["hn"]["data"] == [11, 21, 31]


@pytest.mark.parametrize(
    ("name", "named"), [("mistyped", "TYPE_INT64"), ("short-file", "short"), ("outside", "outside")]
)
def test_a_model_that_no_client_could_use_is_left_out(triton, name, named):
    assert named in index(triton, name)[0]["reason"]


@pytest.mark.parametrize(("kind", "expected"), KINDS.items())
def test_each_kind_of_batch_input(triton, kind, expected):
    x = np.arange(12).reshape(2, 3, 2)
    for _ in range(2):
        seen, y = outputs_of(infer(triton, kind, tensor("x", "FP32", x))).values()
        assert np.reshape(seen["data"], seen["shape"]).tolist() == expected
        assert np.reshape(y["data"], y["shape"]).tolist() == (x - x.mean()).tolist()
    assert triton.http.get(f"/v2/models/{kind}").json()["inputs"] == [
        {"name": "x", "datatype": "FP32", "shape": [-1, -1, 2]}
    ]


def test_ragged_requests_get_what_they_would_alone(triton):
    def check(number):
        x = np.arange(2 * (number % 3 + 1)).reshape(1, -1, 2) + number
        seen, y = outputs_of(infer(triton, "ACCUMULATED_ELEMENT_COUNT", tensor("x", "FP32", x))).values()
        assert (seen["data"], y["data"]) == ([x.size], (x - x.mean()).ravel().tolist())

    with ThreadPoolExecutor(8) as callers:
        list(callers.map(check, range(48)))


def test_a_raw_body_may_be_ragged(triton):
    reply = triton.http.post("/v2/models/ELEMENT_COUNT/infer", content=bytes(24), headers={JSON_LENGTH: "0"})
    assert outputs_of(reply)["y"]["shape"] == [1, 3, 2]


def test_the_length_of_a_ragged_input_is_not_the_rows_of_a_turn(triton):
    reply = turn(triton, "ragged-turns", 1, tensor("x", "FP32", [[1, 2, 3]]), start=True, end=True)
    assert outputs_of(reply)["y"]["data"] == [-1]
