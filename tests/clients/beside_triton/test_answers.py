import json

import numpy as np
import pytest

from tests.clients.cases import VALUES

X = np.array([[1, 3, 2], [-4, 0.5, 8]], np.float32)
ARRAYS = {"STRING" if name == "BYTES" else name: array for name, array in VALUES.items() if name != "BF16"}
NOT_TEXT = np.array([[b"\xff\xfe", b"", b"ends with NUL\0", bytes(range(256))]], object)
OWN_WORDS = "the model's own words"


def text(value):
    return np.array([value], object)


@pytest.mark.parametrize("name", ARRAYS)
def test_each_datatype(both, name):
    assert both.answer("mirror", {name: ARRAYS[name]}).keys() == {f"{name}_out"}


def test_all_datatypes_at_once(both):
    assert len(both.answer("mirror", ARRAYS)) == len(ARRAYS)


@pytest.mark.parametrize("both", ["http"], indirect=True)
@pytest.mark.parametrize("name", ["BOOL", "INT64", "UINT64", "FP32", "FP64", "STRING"])
def test_tensors_as_json(both, name):
    answer = both.answer("mirror", {name: ARRAYS[name]}, outputs=[f"{name}_out"], binary=False)
    assert answer == {f"{name}_out": ARRAYS[name][:, ::-1].tolist()}


def test_bytes_that_are_not_text(both):
    assert both.answer("mirror", {"STRING": NOT_TEXT}) == {"STRING_out": NOT_TEXT[:, ::-1].tolist()}
    assert both.answer("there_and_back", {"text": NOT_TEXT})["twice"] == NOT_TEXT.tolist()


@pytest.mark.parametrize("size", [0, 200_000])
def test_empty_and_large_tensors(both, size):
    numbers = np.arange(size, dtype=np.int32)[None]
    assert both.answer("mirror", {"INT32": numbers}) == {"INT32_out": numbers[:, ::-1].tolist()}


@pytest.mark.parametrize(("version", "factor"), [("", 3), ("1", 1.5), ("2", 3)])
def test_versions_and_parameters(both, version, factor):
    assert both.answer("scale", {"x": X}, model_version=version)["y"] == (X * factor).tolist()


@pytest.mark.parametrize(
    ("model", "outputs"),
    [("scale", ["negated"]), ("scale", ["negated", "y"]), ("scale", ["y", "negated"]), ("diamond", ["y", "left"])],
)
def test_chosen_outputs_and_their_order(both, model, outputs):
    assert both.answer(model, {"x": X}, outputs=outputs).keys() == set(outputs)


@pytest.mark.parametrize(("model", "x"), [("scale", X), ("nested", X), ("one_row", X[0]), ("all_rows", X)])
def test_classification(both, model, x):
    assert np.shape(both.answer(model, {"x": x}, outputs=["y"], class_count=2)["y"])[-1] == 2


@pytest.mark.parametrize(("model", "arrays"), [("subtract", {"a": X, "b": -X}), ("shifted", {"x": X})])
@pytest.mark.parametrize("offset", [{}, {"offset": np.float32([10])}])
def test_optional_inputs(both, model, arrays, offset):
    assert list(both.answer(model, arrays | offset).values()) == [(2 * X + offset.get("offset", 0)).tolist()]


@pytest.mark.parametrize(("model", "trace"), [("reshaped", [[6], [33]]), ("reshaped_twice", [[18], [363]])])
def test_reshape(both, model, trace):
    arrays = {"weight": np.float32([[2], [3]]), "matrix": np.arange(8, dtype=np.float32).reshape(2, 4)}
    assert both.answer(model, arrays)["trace"] == trace


@pytest.mark.parametrize(
    ("model", "x", "factor"), [("diamond", X, -1.5), ("nested", X, 3), ("one_row", X[0], 3), ("all_rows", X, 3)]
)
def test_ensembles(both, model, x, factor):
    assert both.answer(model, {"x": x})["y"] == (x * factor).tolist()


@pytest.mark.parametrize(
    ("callee", "x", "fails"),
    [
        ("scale", X, False),
        ("scale:1", X, False),
        ("nested", X, False),
        ("absent", X, True),
        ("scale:3", X, True),
        ("scale", X[:, :2], True),
    ],
)
def test_calls_to_other_models(both, callee, x, fails):
    assert both.answer("caller", {"model": text(callee), "x": x})["failed"] == [fails]


@pytest.mark.parametrize("topic", ["arguments", "tensor", "request"])
def test_what_a_model_is_told(both, topic):
    (report,) = both.answer("reporter", {"topic": text(topic)})["report"]
    assert json.loads(report)


@pytest.mark.parametrize("model", ["reporter", "over_reporter"])
def test_request_ids_and_parameters(both, model):
    parameters = {"language": "naïve", "beams": 3, "greedy": True}
    options = {"request_id": "r-1", "parameters": parameters, "priority": 1, "outputs": ["report"]}
    (report,) = both.answer(model, {"topic": text("request")}, **options)["report"]
    assert json.loads(report).items() >= {"id": "r-1", "outputs": ["report"]}.items()
    assert json.loads(report)["parameters"] == parameters


def test_a_timeout_is_ignored_where_the_configuration_allows_none(both):
    assert both.answer("nested", {"x": X}, timeout=1)["y"] == (3 * X).tolist()


@pytest.mark.parametrize(
    "habit",
    [
        "none",
        "other order",
        "other datatype",
        "other size",
        "other rank",
        "scalar",
        "empty",
        "missing output",
        "undeclared output",
        "objects",
        "fixed-width bytes",
    ],
)
def test_outputs_go_to_the_client_as_the_model_made_them(both, habit):
    assert "text" in both.answer("careless", {"habit": text(habit)})


@pytest.mark.parametrize("model", ["careless", "over_careless"])
@pytest.mark.parametrize(
    "habit", ["exception", "model exception", "INTERNAL", "INVALID_ARG", "NOT_FOUND", "UNAVAILABLE", "UNSUPPORTED"]
)
def test_a_failure_has_the_models_words_and_ends_only_its_request(both, model, habit):
    for message in both.refusal(model, {"habit": text(habit)}):
        assert OWN_WORDS in message
    assert "y" in both.answer(model, {"habit": text("none")})


@pytest.mark.parametrize("habit", ["other datatype", "other size", "missing output"])
def test_a_step_refuses_what_the_step_before_got_wrong(both, habit):
    for message in both.refusal("over_careless", {"habit": text(habit)}):
        assert "over_careless" in message


@pytest.mark.parametrize("model", ["scale", "diamond", "all_rows"])
@pytest.mark.parametrize(
    ("arrays", "outputs"),
    [
        pytest.param({"x": X[:, :2]}, [], id="size"),
        pytest.param({"x": X[0]}, [], id="rank"),
        pytest.param({"x": np.tile(X, (3, 1))}, [], id="rows"),
        pytest.param({"x": X.astype(np.int32)}, [], id="datatype"),
        pytest.param({"z": X}, [], id="input"),
        pytest.param({"x": X}, ["z"], id="output"),
    ],
)
def test_bad_requests(both, model, arrays, outputs):
    both.refusal(model, arrays, outputs=outputs)


@pytest.mark.parametrize("model", ["absent", "cycle", "cannot_start"])
def test_models_that_are_not_served(both, model):
    both.refusal(model, {"x": X})


@pytest.mark.parametrize("model", ["foursome", "over_foursome"])
def test_dynamic_batching_hands_execute_several_requests(both, model):
    answers = both.answers_at_once(model, [{"x": X[:1] + caller} for caller in range(4)])
    assert [answer["company"] for answer in answers] == [[[4]]] * 4


def test_without_dynamic_batching_execute_gets_one_request(both):
    answers = both.answers_at_once("reporter", [{"topic": text("request")}] * 8)
    assert {json.loads(answer["report"][0])["company"] for answer in answers} == {1}


def test_concurrent_callers_get_their_own_answers(both):
    rows = [X[: 1 + caller % 2] + caller for caller in range(16)]
    answers = both.answers_at_once("nested", [{"x": x} for x in rows])
    assert [answer["y"] for answer in answers] == [(3 * x).tolist() for x in rows]


@pytest.mark.parametrize(("model", "factor"), [("accumulator", 1), ("over_accumulator", 3)])
def test_interleaved_sequences_with_controls(both, model, factor):
    for step in (1, 2, 3):
        for sequence, x in ((7, X[:1]), (2**40, X[1:])):
            flags = {"sequence_id": sequence, "sequence_start": step == 1, "sequence_end": step == 3}
            assert both.answer(model, {"x": x}, **flags)["y"] == (step * factor * x).tolist()


@pytest.mark.parametrize("model", ["accumulator", "over_accumulator"])
@pytest.mark.parametrize(
    ("x", "flags"),
    [
        pytest.param(X[:1], {}, id="no id"),
        pytest.param(X[:1], {"sequence_id": 8}, id="no start"),
        pytest.param(X, {"sequence_id": 9, "sequence_start": True}, id="two rows"),
    ],
)
def test_bad_sequences(both, model, x, flags):
    both.refusal(model, {"x": x}, **flags)
