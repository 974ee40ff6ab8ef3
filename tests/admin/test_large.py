import hashlib
import re
import shutil
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.catalog.uploading import external
from tests.support.models import parse

ROWS, WIDTH, ROWS_AT_ONCE = 600_000, 1024, 2000
TABLE_BYTES = ROWS * WIDTH * 4


def peak_memory(server):
    status = Path(f"/proc/{server.worker_pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024


def table_rows(numbers):
    return (np.asarray(numbers)[:, None] + np.arange(WIDTH)).astype(np.float32)


@pytest.mark.large
@pytest.mark.fresh_interpreter
@pytest.mark.skipif(sys.platform != "linux", reason="reads the server's peak memory from /proc")
def test_weights_of_over_two_gigabytes_stream_in_answer_and_stream_out(start_server, tmp_path):
    assert TABLE_BYTES > 2**31
    model = parse(f"g (int64[N] ids) => (float[N,{WIDTH}] rows) {{ rows = Gather (table, ids) }}")
    model.graph.initializer.append(external("table", "table.bin", (ROWS, WIDTH), length=TABLE_BYTES))
    server = start_server(device="cpu")
    sent, peaks = hashlib.sha256(), {"idle": peak_memory(server)}

    def body():
        yield b'--b0undary\r\nContent-Disposition: form-data; name="model"\r\n\r\n' + model.SerializeToString()
        yield b'\r\n--b0undary\r\nContent-Disposition: form-data; name="data"; filename="table.bin"\r\n\r\n'
        for start in range(0, ROWS, ROWS_AT_ONCE):
            sent.update(piece := table_rows(range(start, start + ROWS_AT_ONCE)).tobytes())
            yield piece
        peaks["received"] = peak_memory(server)
        yield b"\r\n--b0undary--\r\n"

    started = time.monotonic()
    headers = {"Content-Type": "multipart/form-data; boundary=b0undary"}
    reply = server.http.post("/models/large", content=body(), headers=headers, timeout=900)
    uploaded = time.monotonic()
    assert reply.status_code == 201, reply.text
    ids = [0, 2**31 // (4 * WIDTH), ROWS - 1]
    assert server.outputs("large", {"ids": ids})["rows"] == table_rows(ids).tolist()
    peaks["loaded"] = peak_memory(server)

    with server.http.stream("GET", "/models/large/file") as download, (tmp_path / "large.zip").open("wb") as file:
        file.writelines(download.iter_raw())
    peaks["downloaded"] = peak_memory(server)
    print(f"upload {uploaded - started:.0f} s, download {time.monotonic() - uploaded:.0f} s")
    print("peak MiB:", {stage: size // 2**20 for stage, size in peaks.items()})
    with zipfile.ZipFile(tmp_path / "large.zip") as archive, archive.open("table.bin") as table:
        assert hashlib.file_digest(table, "sha256").digest() == sent.digest()
    assert peaks["received"] - peaks["idle"] < TABLE_BYTES / 20
    assert peaks["downloaded"] - peaks["loaded"] < TABLE_BYTES / 20

    # pytest keeps the folders of its last runs.
    server.stop()
    shutil.rmtree(tmp_path)
