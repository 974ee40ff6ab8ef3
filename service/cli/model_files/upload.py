"""The body of an upload: a model, its external weights, assets and samples, read from disk as they are sent."""

import secrets
from collections.abc import Iterator
from pathlib import Path

from service.cli.terminal import CliError
from service.core.assets import ModelFiles
from service.core.errors import Invalid, listing
from service.store.disk import read_chunks

_LOCATION_KEY = b"location"
_FILE_NAME_ESCAPES = str.maketrans({'"': '\\"', "\r": "%0D", "\n": "%0A"})


class UploadBody:
    """Multipart, with one file open at a time: a model may have more weights files than a process may open."""

    def __init__(self, files: ModelFiles, samples: Path | None) -> None:
        parts = [("model", "model.onnx", files.model)]
        parts += [("data", location, file) for location, file in find_weights(files.model).items()]
        parts += [("assets", path, file) for path, file in files.assets.items()]
        if samples is not None:
            parts.append(("samples", "samples.npz", samples))
        boundary = secrets.token_hex(16)
        self._parts = [(_part_head(boundary, field, name), file, file.stat().st_size) for field, name, file in parts]
        self._end = f"--{boundary}--\r\n".encode()
        self.size = sum(len(head) + size + len(b"\r\n") for head, _, size in self._parts) + len(self._end)
        self.headers = {"Content-Type": f"multipart/form-data; boundary={boundary}", "Content-Length": str(self.size)}

    def __iter__(self) -> Iterator[bytes]:
        for head, file, remaining in self._parts:
            yield head
            for chunk in read_chunks(file):
                remaining -= len(chunk)
                if remaining < 0:
                    break
                yield chunk
            if remaining:
                raise CliError(f"{file} changed while it was sent; push it again once it is complete")
            yield b"\r\n"
        yield self._end


def _part_head(boundary: str, field: str, file_name: str) -> bytes:
    disposition = f'form-data; name="{field}"; filename="{file_name.translate(_FILE_NAME_ESCAPES)}"'
    return f"--{boundary}\r\nContent-Disposition: {disposition}\r\n\r\n".encode()


def find_weights(model: Path) -> dict[str, Path]:
    files = {location: model.parent / location for location in weight_locations(model)}
    if missing := [location for location, file in files.items() if not file.is_file()]:
        raise CliError(f"the external weights {listing(missing)} of {model} are missing; put them beside it")
    return files


def weight_locations(model: Path) -> list[str]:
    if not _may_have_external_weights(model):
        return []
    from service.graph.files import read_model
    from service.graph.weights import locations

    try:
        return locations(read_model(model)[0])
    except Invalid:
        # Leave it to the server to say what is wrong with the model.
        return []


def _may_have_external_weights(model: Path) -> bool:
    """A quick search that saves parsing most models, which would hold the whole file in memory twice."""
    overlap = b""
    for chunk in read_chunks(model):
        if _LOCATION_KEY in overlap + chunk:
            return True
        overlap = chunk[-len(_LOCATION_KEY) :]
    return False
