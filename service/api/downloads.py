"""Sends a version's files back as they were uploaded."""

import zipfile
from collections.abc import Iterator
from pathlib import Path

from fastapi.responses import FileResponse, Response, StreamingResponse

from service.catalog.catalog import Files

_READ_BYTES = 2**20


def download(files: Files) -> Response:
    # Fails here, with a clear error, rather than in the middle of the reply.
    size = sum(path.stat().st_size for path in (files.model, *files.weights.values()))
    stem = f"{files.name}-{files.version}"
    headers = {"X-Model-Version": str(files.version), "X-Files-Bytes": str(size)}
    if not files.weights:
        response = FileResponse(
            files.model, filename=f"{stem}.onnx", media_type="application/octet-stream", headers=headers
        )
        response.chunk_size = _READ_BYTES
        return response
    model_name = "model.onnx"
    while model_name in files.weights:
        model_name = f"_{model_name}"
    headers["Content-Disposition"] = f'attachment; filename="{stem}.zip"'
    archive = _zipped({model_name: files.model, **files.weights})
    return StreamingResponse(archive, media_type="application/zip", headers=headers)


class _Outbox:
    """What zipfile has written and the caller has not been sent yet."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []

    def write(self, data: bytes) -> int:
        self._parts.append(data)
        return len(data)

    def flush(self) -> None:
        """zipfile calls this; the parts leave through `empty`."""

    def close(self) -> None:
        """As `flush`."""

    def empty(self) -> bytes:
        content, self._parts = b"".join(self._parts), []
        return content


def _zipped(members: dict[str, Path]) -> Iterator[bytes]:
    outbox = _Outbox()
    with zipfile.ZipFile(outbox, "w") as archive:
        for name, path in members.items():
            entry = zipfile.ZipInfo(name)
            entry.file_size, entry.external_attr = path.stat().st_size, 0o644 << 16
            with path.open("rb") as source, archive.open(entry, "w") as target:
                while chunk := source.read(_READ_BYTES):
                    target.write(chunk)
                    yield outbox.empty()
    yield outbox.empty()
