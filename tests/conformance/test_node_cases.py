"""Every node case of the common operators, through a server. `make conformance` sends those of all operators."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from conformance.cases import all_cases
from conformance.trip import FAILED, PASSED, PASSED_BEYOND, RUNTIME_WRONG, send

OPERATORS = """Constant AveragePool MaxPool GlobalAveragePool GlobalMaxPool Conv BatchNormalization Dropout Gemm
    LSTM RNN Elu Relu Selu Flatten ReduceMean Reshape Softmax Squeeze Add Concat Mul""".split()  # noqa: SIM905


def named(name):
    return next(case for case in all_cases() if case.name == name)


@pytest.mark.parametrize("operator", OPERATORS)
def test_every_case_is_answered_rightly_or_as_onnxruntime_answers_it(server, operator):
    cases = [case for case in all_cases() if case.operators == {operator} and "training" not in case.name]
    # An edit and a second upload take three times as long as the rest, so the first and the last case stand for all.
    edited = {cases[0].name, cases[-1].name}
    with ThreadPoolExecutor(3) as pool:
        outcomes = list(pool.map(lambda case: send(server.http, case, round_trip=case.name in edited), cases))
    assert [outcome for outcome in outcomes if outcome.cause not in (PASSED, PASSED_BEYOND, RUNTIME_WRONG)] == []


def test_the_cases_hold_a_model_with_no_inputs_and_asymmetric_padding():
    assert (named("test_constant").inputs, named("test_constant").operators) == ({}, {"Constant"})
    assert named("test_conv_with_strides_and_asymmetric_padding").operators == {"Conv"}


def test_a_wrong_answer_is_blamed_on_the_runtime_only_if_it_gives_the_same(start_server, monkeypatch):
    server, case = start_server(), named("test_relu")
    negated = replace(case, outputs={"y": -case.outputs["y"]})
    assert send(server.http, negated, round_trip=False).cause == RUNTIME_WRONG
    monkeypatch.setattr("conformance.trip.predict_npz", lambda *_: {"y": case.outputs["y"] + 1})
    assert [send(server.http, each, round_trip=False).cause for each in (case, negated)] == [FAILED, FAILED]


def test_refusing_what_bare_onnxruntime_passes_is_a_failure(start_server):
    outcome = send(start_server(admission_timeout_s=0.0001).http, named("test_relu"))
    assert (outcome.cause, outcome.bare_passes) == (FAILED, True)
    assert "admission_timeout_s" in outcome.detail
