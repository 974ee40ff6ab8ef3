"""Sends a version's files back as they were uploaded."""

import io
import zipfile
from collections.abc import Generator
from functools import partial
from pathlib import Path
from typing import BinaryIO

from fastapi.responses import Response, StreamingResponse
from starlette.background import BackgroundTask, BackgroundTasks

from service.catalog.catalog import Files
from service.store.disk import read_chunks

_READ_BYTES = 2**20


def download(files: Files, asset: str | None = None) -> Response:
    stem = f"{files.name}-{files.version}"
    headers = {"X-Model-Version": str(files.version), "X-Files-Bytes": str(files.size)}
    if not files.others:
        # Not FileResponse, which answers a bad Range header with errors that are not in our form.
        name = asset.rpartition("/")[2] if asset else f"{stem}.onnx"
        headers |= {"Content-Disposition": f'attachment; filename="{name}"', "Content-Length": str(files.size)}
        return _streamed(files, read_chunks(files.main), "application/octet-stream", headers)
    model_name = "model.onnx"
    while model_name in files.others:
        model_name = f"_{model_name}"
    headers["Content-Disposition"] = f'attachment; filename="{stem}.zip"'
    return _streamed(files, _zipped({model_name: files.main, **files.others}), "application/zip", headers)


def send_open_file(file: BinaryIO, media_type: str, headers: dict[str, str]) -> Response:
    pieces = iter(partial(file.read, _READ_BYTES), b"")
    return StreamingResponse(pieces, media_type=media_type, headers=headers, background=BackgroundTask(file.close))


def _streamed(files: Files, pieces: Generator[bytes], media_type: str, headers: dict[str, str]) -> Response:
    # After a caller has left, the open file would keep a deleted version's bytes on the disk.
    closing = BackgroundTasks([BackgroundTask(pieces.close), BackgroundTask(files.release)])
    return StreamingResponse(pieces, media_type=media_type, headers=headers, background=closing)


class _Outbox(io.IOBase):
    """What zipfile has written and the caller has not been sent yet."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []

    def write(self, data: bytes) -> int:
        self._parts.append(data)
        return len(data)

    def empty(self) -> bytes:
        content, self._parts = b"".join(self._parts), []
        return content


def _zipped(members: dict[str, Path]) -> Generator[bytes]:
    outbox = _Outbox()
    with zipfile.ZipFile(outbox, "w") as archive:
        for name, path in members.items():
            entry = zipfile.ZipInfo(name)
            entry.file_size, entry.external_attr = path.stat().st_size, 0o644 << 16
            with archive.open(entry, "w") as target:
                for piece in read_chunks(path):
                    target.write(piece)
                    yield outbox.empty()
    yield outbox.empty()
