"""Which samples a model counts as answering."""

import asyncio

import numpy as np
import pytest

from service.codecs.npy import write_npz
from service.core.config import Config
from service.core.errors import Invalid
from service.graph.analysis.sample_checks import SampleRun
from service.graph.sources import save
from service.runtime.onnxruntime_sessions import open_as_served
from service.sandbox import launcher
from service.schemas.jobs.job import Source
from service.schemas.jobs.validate import KnownInputs, Validate
from tests.support.models import ENDLESS, parse

LOG = "g (float[N,2] x) => (float[N,2] y) { y = Log (x) }"
TABLE = "g (int64[N] x) => (float[N] y) <float[3] t = {1, 2, 3}> { y = Gather (t, x) }"
PAIRS = "g (float[N] x) => (float[M,2] y) <int64[2] s = {-1, 2}> { y = Reshape (x, s) }"
ZIPPED = """g (float[N,2] x) => (seq(map(int64, float)) y) {
    l = Log (x)  y = ai.onnx.ml.ZipMap <classlabels_int64s = [0, 1]> (l) }"""


def results(folder, graph, x, **options):
    session = open_as_served(parse(graph).SerializeToString(), folder, 1)
    signature = session.signature()
    return SampleRun(session, signature, {"x": np.array(x, signature.inputs[0].dtype)}).results(**options)


@pytest.mark.parametrize(
    ("graph", "x", "is_answered"),
    [
        (TABLE, [7, 8], False),
        (TABLE, [7] * 500 + [1], True),
        (LOG, [[-1, 1], [1, -1]], False),
        (LOG, [[-1, 1], [1, 1]], True),
        (LOG, [[0, 0]], True),
        (LOG, np.zeros((0, 2)), True),
        (LOG.replace("float", "float16"), [[-1, 1]], False),
        (LOG.replace("N", "1"), [[-1, 1], [1, 1]], True),
        (LOG.replace("N", "1"), [[-1, 1], [-1, 1]], False),
        (LOG.replace("N", "2"), [[-1, 1], [1, 1]], True),
        (LOG.replace("N", "2"), [[-1, 1], [1, -1]], False),
        (LOG.replace("[N,2]", ""), -1, False),
        (ZIPPED, [[-1, 1], [1, -1]], False),
        (ZIPPED, [[-1, 1], [1, 1]], True),
        (PAIRS, [1, 2], True),
        (PAIRS, [1], False),
    ],
)
def test_one_sample_without_a_failure_or_a_nan_is_enough(tmp_path, graph, x, is_answered):
    assert bool(results(tmp_path, graph, x, until_answered=True).answered) == is_answered


def test_a_failure_counts_only_where_the_other_version_answers(tmp_path):
    x = [0] * 30 + [7, 2]
    old, same = results(tmp_path, TABLE, x), results(tmp_path, TABLE.replace("3}", "4}"), x)
    shorter = results(tmp_path, TABLE.replace("[3] t = {1, 2, 3}", "[2] t = {1, 2}"), x)
    assert same.failure_among(old.answered) is None
    assert shorter.failure_among(old.answered).startswith("on row 31, ")


def test_a_row_is_known_to_be_answered_if_its_piece_was(tmp_path):
    x = [[1, 1], [1, 1], [-1, 1], [1, 1]]
    old, new = results(tmp_path, LOG.replace("Log", "Neg"), x), results(tmp_path, LOG, x)
    assert new.failure_among(old.answered) == "on row 2, the output 'y' holds NaN"


def test_a_version_that_answers_only_single_rows_fails_on_several(tmp_path):
    single = "g (float[N,2] x) => (float[N,2] y) <int64[2] s = {1, 2}> { y = Reshape (x, s) }"
    x = [[1, 2], [3, 4], [5, 6]]
    assert "on rows 1 to 2" in results(tmp_path, single, x).failure_among(results(tmp_path, LOG, x).answered)


def test_a_run_that_never_ends_fails_but_a_stored_version_keeps_its_analysis(tmp_path, monkeypatch):
    monkeypatch.setattr(launcher, "_LEAST_SAMPLES_SECONDS", 0)
    sandbox, model = launcher.Sandbox(Config(probe_timeout_s=0.1)), save(ENDLESS.encode(), tmp_path)
    samples = save(write_npz({"x": np.ones(1, np.float32)}), tmp_path)
    source = Source(model=model, samples=samples)
    with pytest.raises(Invalid, match="did not end") as caught:
        asyncio.run(sandbox.run(tmp_path, Validate(source)))
    assert caught.value.code == "samples_failed"
    report = asyncio.run(sandbox.run(tmp_path, Validate(source, KnownInputs(file=samples), is_stored=True)))
    assert "did not end" in report.known_inputs.failure_among([(0, 0)])
    assert report.analysis.reason == (
        "the probes ran past their time limit; upload real inputs as `samples`, or raise probe_timeout_s"
    )
