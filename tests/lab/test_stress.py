import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn.linear_model import LinearRegression

from tests.support.admission import admit
from tests.support.models import bare_session, parse


def centred_frames(target):
    return parse(f"""g (float[N,T] x) => (float[N,T] y) <int64[{len(target)}] f = {{{str(target)[1:-1]}}},
        int64[1] last = {{-1}}> {{
        s = Shape (x) r = Reshape (x, f) m = ReduceMean (r, last) c = Sub (r, m) y = Reshape (c, s) }}""")


def test_a_reshape_that_cuts_across_rows_at_other_sizes_forbids_merging(tmp_path):
    model = centred_frames([-1, 4])
    (mixed,) = bare_session(model).run(None, {"x": np.array([[1] * 6, [1001] * 6], np.float32)})
    assert mixed[0, -1] == -500
    verdict, _ = admit(tmp_path, model)
    assert not verdict.mergeable
    assert "cut across rows" in verdict.reason


def test_a_reshape_that_keeps_the_rows_may_refuse_other_sizes(tmp_path):
    assert admit(tmp_path, centred_frames([0, -1, 4]))[0].mergeable


@pytest.mark.parametrize(("level", "has_samples"), [(101_325, False), (101_325, True), (3000, True), (0, True)])
def test_a_linear_regression_merges_only_where_that_keeps_its_answers(tmp_path, level, has_samples):
    random = np.random.default_rng(0)
    offsets = random.normal(size=(512, 12))
    features = (level * random.normal(1, 0.01, (512, 1)) + offsets).astype(np.float32)
    model = to_onnx(LinearRegression().fit(features.astype(float), offsets @ random.normal(size=12)), features[:1])
    verdict, _ = admit(tmp_path, model, {"X": features[:64]} if has_samples else None)
    session = bare_session(model)
    alone = np.concatenate([session.run(None, {"X": row[None]})[0] for row in features])
    is_kept = np.allclose(session.run(None, {"X": features})[0], alone, rtol=1e-4, atol=1e-4)
    assert is_kept or not verdict.mergeable
    assert level or verdict.mergeable


def test_quantized_concat_and_softmax_keep_rows_apart(tmp_path):
    def quantized(axis):
        return parse(f"""g (float[N,4] x) => (y) <float s = {{0.1}}, uint8 z = {{128}}> {{
            q = QuantizeLinear (x, s, z) c = com.microsoft.QLinearConcat <axis = 1> (s, z, q, s, z, q, s, z)
            p = com.microsoft.QLinearSoftmax <axis = {axis}, opset = 13> (c, s, z, s, z)
            y = DequantizeLinear (p, s, z) }}""")

    assert [admit(tmp_path, quantized(axis))[0].mergeable for axis in (1, 0)] == [True, False]
