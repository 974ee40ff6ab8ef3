import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from service.codecs.tables.formats import ARROW, CSV, PARQUET
from tests.support.models import onnx_text
from tests.support.server import refusal

ROWS = 100_000
READERS = {CSV: pd.read_csv, PARQUET: pd.read_parquet, ARROW: lambda file: pa.ipc.open_stream(file).read_pandas()}


@pytest.fixture(scope="module")
def difference(server):
    graph = "g (float[N, 1] a, float[N, 1] b) => (float[N, 1] y) { y = Sub (a, b) }"
    return server.publish("difference", onnx_text(graph))["name"]


def send(server, model, content, accept="*/*", media_type=CSV):
    headers = {"Content-Type": media_type, "Accept": accept}
    return server.http.post("/predict", params={"model": model}, content=content, headers=headers)


@pytest.mark.parametrize("accept", READERS)
def test_any_request_may_ask_for_a_table(server, difference, accept):
    for content, media_type in [
        ("b,a\n1,5\n2,0\n", "text/csv; charset=utf-8"),
        (pd.DataFrame({"b": [1, 2], "a": [5, 0]}).to_parquet(), PARQUET),
        ('{"records": [{"b": 1, "a": 5}, {"a": 0, "b": 2}]}', "application/json"),
        ('{"inputs": {"a": [5, 0], "b": [1, 2]}}', "application/json"),
    ]:
        assert send(server, difference, content, media_type=media_type).json()["outputs"] == {"y": [[4], [-2]]}
        reply = send(server, difference, content, accept, media_type)
        assert (reply.headers["content-type"].partition(";")[0], reply.headers["x-model-version"]) == (accept, "1")
        assert READERS[accept](io.BytesIO(reply.content)).to_dict("list") == {"y": [4, -2]}


def test_concurrent_callers_get_their_own_rows_and_errors(server, difference):
    def ask(number):
        rows = [{"a": number, "b": row} for row in range(1 + number % 3)]
        data = {"records": rows} if number % 2 else {"inputs": {name: [row[name] for row in rows] for name in "ab"}}
        if number % 10 == 1:
            del rows[-1]["b"]
            reply = server.http.post("/predict", json={"model": difference, **data})
            assert f"row {len(rows)}: the table has no column 'b'" in refusal(reply, 422, "missing_input")
        else:
            reply = server.http.post("/predict", json={"model": difference, **data})
            assert reply.json()["outputs"] == {"y": [[number - row["b"]] for row in rows]}

    with ThreadPoolExecutor(16) as callers:
        list(callers.map(ask, range(200)))


def test_wrong_requests_say_what_to_send(server, difference):
    assert "text/csv" in refusal(send(server, difference, "a,b\n1,2\n", media_type="text/plain"), 400, "invalid_json")
    assert "as Parquet" in refusal(send(server, difference, "a,b\n1,2\n", media_type=PARQUET), 400, "invalid_table")
    assert "both" in refusal(server.predict(difference, [1], records=[{}]), 422, "invalid_request")
    assert "objects" in refusal(server.predict(difference, None, records=[1]), 422, "invalid_request")


def test_a_column_transformer_matches_scikit_learn(server):
    from skl2onnx import to_onnx
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    random = np.random.default_rng(0)
    spend = np.where(random.random(ROWS) < 0.1, np.nan, random.normal(50, 20, ROWS)).astype(np.float32)
    zips, ages = random.choice(["01234", "1234", "NA"], ROWS).astype(object), random.integers(18, 90, ROWS)
    frame = pd.DataFrame({"age": ages, "monthly spend": spend, "zip": pd.Series(zips, dtype=object)})
    columns = make_column_transformer(
        (StandardScaler(), ["age"]), (SimpleImputer(), ["monthly spend"]), (OneHotEncoder(), ["zip"])
    )
    labels = np.where((zips == "01234") | (ages > 70), "leaves", "stays")
    pipeline = make_pipeline(columns, LogisticRegression()).fit(frame[:2000], labels[:2000])
    server.publish("churn", to_onnx(pipeline, frame[:1]))
    reply = send(server, "churn", frame[["zip", "monthly spend", "age"]].to_csv(sep=";", decimal=","), CSV)
    scored = pd.read_csv(io.BytesIO(reply.content))
    assert list(scored) == ["output_label", "output_probability.leaves", "output_probability.stays"], reply.text[:300]
    np.testing.assert_allclose(scored.iloc[:, 1:], pipeline.predict_proba(frame), atol=1e-4)
    assert scored["output_label"].tolist() == pipeline.predict(frame).tolist()


def test_lightgbm_matches_through_the_columns_setting(server):
    from lightgbm import LGBMRegressor
    from onnxmltools import convert_lightgbm
    from onnxmltools.convert.common.data_types import FloatTensorType

    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(ROWS, 3)).astype(np.float32), columns=["a", "b", "c"])
    target = frame["a"] - 2 * frame["c"]
    frame = frame.mask(random.random(frame.shape) < 0.1)
    model = LGBMRegressor(n_estimators=10, n_jobs=1, verbose=-1).fit(frame[:2000], target[:2000])
    server.publish("boosted", convert_lightgbm(model, initial_types=[("X", FloatTensorType([None, 3]))]))
    content = frame[["c", "a", "b"]].to_csv(index=False)
    assert "`columns`" in refusal(send(server, "boosted", content), 422, "missing_input")
    assert "2 names" in refusal(
        server.http.patch("/models/boosted", json={"columns": ["a", "b"]}), 422, "invalid_setting"
    )
    assert server.http.patch("/models/boosted", json={"columns": list(frame)}).status_code == 200
    expected = model.predict(frame)
    np.testing.assert_allclose(
        np.ravel(send(server, "boosted", content).json()["outputs"]["variable"]), expected, atol=1e-4
    )
    by_name = server.outputs("boosted", frame[["b", "c", "a"]][:5].to_dict("list"))
    np.testing.assert_allclose(np.ravel(by_name["variable"]), expected[:5], atol=1e-4)
