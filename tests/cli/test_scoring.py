import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests.cli.support import Command, misused, printed, refused
from tests.support import text
from tests.support.models import onnx_text

ROWS = 40_000
LOOKUP = "g (int64[N] at, float[N] x) => (float[N] y) <float[2] t = {%s, 20}> { v = Gather (t, at)  y = Add (v, x) }"
FORMATS = {
    "csv": (lambda frame, path: frame.to_csv(path, index=False), lambda path: pd.read_csv(path, dtype={"id": str})),
    "parquet": (pd.DataFrame.to_parquet, pd.read_parquet),
    "arrow": (pd.DataFrame.to_feather, pd.read_feather),
    "jsonl": (
        lambda frame, path: frame.to_json(path, orient="records", lines=True),
        lambda path: pd.read_json(path, lines=True, dtype={"id": str}),
    ),
}


@pytest.fixture(scope="module")
def model(server):
    return server.publish("lookup", onnx_text(LOOKUP % 10), max_batch_rows=4096)["name"]


@pytest.fixture
def frame():
    return pd.DataFrame({"x": np.arange(ROWS), "id": [f"{row:06}" for row in range(ROWS)], "at": 0})


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_file_is_scored_in_order(ortserve, model, frame, tmp_path, suffix):
    write, read = FORMATS[suffix]
    write(frame, tmp_path / f"rows.{suffix}")
    summary = printed(ortserve("predict", model, f"rows.{suffix}", "-o", f"scored.{suffix}", "--keep", "id"))
    assert json.loads(summary) == {"model": model, "version": 1, "device": "cpu", "rows": ROWS}
    scored = read(tmp_path / f"scored.{suffix}")
    assert scored.to_dict("list") == {"id": frame["id"].tolist(), "y": (frame["x"] + 10).tolist()}


def test_kept_cells_are_unchanged_unless_they_would_run(ortserve, model, tmp_path):
    (tmp_path / "rows.csv").write_text("Title\nID;at;x\n01234;1;-20,5\n=A1;0;\n-7;0;1\n")
    assert printed(ortserve("predict", model, "rows.csv", "--keep", "id")) == "ID,y\n01234,-0.5\n'=A1,nan\n-7,11\n"
    assert "3 rows" in ortserve.on_terminal("predict", model, "rows.csv", "-o", "scored.csv")


@pytest.mark.parametrize(
    ("cell", "message"), [("", "row 30001, column 'at' is empty"), (7, "row 30001: the model fails")]
)
def test_a_failure_names_the_row_and_leaves_no_output(ortserve, model, frame, tmp_path, cell, message):
    frame.assign(at=[cell if row == 30_000 else 0 for row in range(ROWS)]).to_csv(tmp_path / "rows.csv")
    assert message in refused(ortserve("predict", model, "rows.csv", "-o", "scored.csv"))
    assert [path.name for path in tmp_path.iterdir()] == ["rows.csv"]


def test_skipped_rows_are_reported_and_the_table_is_never_replaced(ortserve, model, tmp_path):
    (tmp_path / "rows.csv").write_text(rows := "at,x\n0,1\n,\n1,1\n")
    result = ortserve("predict", model, "rows.csv")
    assert (result.stdout, b"skipped (1)" in result.stderr) == (b"y\n11\n21\n", True)
    assert "replace the table" in misused(ortserve("predict", model, "rows.csv", "-o", "./rows.csv"))
    assert (tmp_path / "rows.csv").read_text() == rows


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
def test_a_kept_time_has_its_nanoseconds(ortserve, model, frame, tmp_path, suffix):
    frame[:1].assign(when=pd.Timestamp("2020-01-02 03:04:05.123456789")).to_parquet(tmp_path / "rows.parquet")
    printed(ortserve("predict", model, "rows.parquet", "-o", f"scored.{suffix}", "--keep", "when"))
    assert "05.123456789" in str(FORMATS[suffix][1](tmp_path / f"scored.{suffix}")["when"][0])


def test_an_image_is_sent_by_its_content(ortserve, model, tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "picture", "PNG")
    assert "takes no text or image" in refused(ortserve("predict", model, "picture"))


def test_a_503_is_retried_and_a_new_version_changes_nothing(server, frame, tmp_path):
    server.publish("moving", onnx_text(LOOKUP % 10))
    posts = []

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {name: self.headers[name] for name in ("Content-Type", "Accept") if name in self.headers}
            reply = server.http.request(self.command, self.path, content=body, headers=headers)
            status, content = reply.status_code, reply.content
            posts.extend([self.path] * (self.command == "POST"))
            if len(posts) == 2:
                server.publish("moving", onnx_text(LOOKUP % 11))
                status, content = 503, b'{"error": "full", "code": "queue_full"}'
            self.send_response(status)
            self.send_header("Content-Type", reply.headers["Content-Type"])
            self.end_headers()
            self.wfile.write(content)

        do_POST = do_GET

    frame[:2000].to_csv(tmp_path / "rows.csv.gz")
    with HTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        result = Command(tmp_path, f"http://127.0.0.1:{proxy.server_port}")("predict", "moving", "rows.csv.gz")
        proxy.shutdown()
    assert len(posts) > 2
    assert printed(result).split() == ["y", *map(str, range(10, 2010))]


def test_json_may_be_records_and_be_saved_as_a_table(ortserve, model, tmp_path):
    printed(ortserve("predict", model, '{"records": [{"at": 1, "x": 1}]}', "-o", "one.csv"))
    assert (tmp_path / "one.csv").read_text() == "y\n21\n"
    assert "need a table" in misused(ortserve("predict", model, "[1]", "--keep", "id"))
    assert ".parquet" in misused(ortserve("predict", model, "one.csv", "-o", "scored.xlsx"))


def test_texts_come_from_flags_or_from_a_column(ortserve, server, tmp_path):
    text.publish(server, "embedder", text.model(), text.sentence_files("Normalize"))
    texts = ["The cat, sat.", "dogs ran far " * 9]
    reply = json.loads(printed(ortserve("predict", "embedder", "--text", texts[0], "--text", texts[1])))
    np.testing.assert_allclose(reply["outputs"]["embedding"], text.unit_means(texts), atol=1e-5)
    pd.DataFrame({"review": texts}).to_csv(tmp_path / "rows.csv")
    printed(ortserve("predict", "embedder", "rows.csv", "--text-column", "review", "-o", "scored.parquet"))
    scored = pd.read_parquet(tmp_path / "scored.parquet")
    assert scored.pop("truncated").tolist() == [False, True]
    np.testing.assert_allclose(scored, text.unit_means(texts), atol=1e-5)
