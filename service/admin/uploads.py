"""Streams the body of an upload, plain or multipart, or the form of an edit, into staged files."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from service.catalog.publisher import Upload
from service.core import assets
from service.core.errors import Invalid, TooLarge, Unreadable, quote, suggest
from service.store.staging import StagedFile, Staging

# Chunks are gathered to this size, since each write is a trip to a thread.
_WRITE_BYTES = 2**21
_MOST_UPLOAD_FILES = 10_000


class Form(NamedTuple):
    what: str
    # The first is required, and is the body itself if that is not multipart.
    parts: tuple[str, ...]
    example_file: str
    options: str


_UPLOAD = Form("upload", ("model", "data", "assets", "samples"), "model.onnx", "settings go in the query")
EDIT = Form("edit", ("request", "samples"), "edits.json", "options go in `request`")


class Parts(NamedTuple):
    single: dict[str, Path]
    # The `data` and `assets` parts, by file name.
    weights: dict[str, Path]
    assets: dict[str, Path]


def is_multipart(content_type: bytes) -> bool:
    return parse_options_header(content_type)[0].lower() == b"multipart/form-data"


async def receive_upload(body: AsyncIterator[bytes], content_type: bytes, staging: Staging) -> Upload:
    single, weights, sent = await receive_parts(body, content_type, staging, _UPLOAD)
    standard = {name: sent[path] for name, path in assets.standard_assets(sent).items()}
    return Upload(staging, single["model"], weights, single.get("samples"), sent | standard)


async def receive_parts(body: AsyncIterator[bytes], content_type: bytes, staging: Staging, form: Form) -> Parts:
    boundary = parse_options_header(content_type)[1].get(b"boundary", b"")
    try:
        sink = _Multipart(staging, form, boundary) if is_multipart(content_type) else _Plain(staging, form)
        pending = bytearray()
        async for chunk in body:
            pending += chunk
            if len(pending) >= _WRITE_BYTES:
                await asyncio.to_thread(sink.write, bytes(pending))
                pending.clear()
        await asyncio.to_thread(sink.write, bytes(pending))
        return await asyncio.to_thread(sink.finish)
    except FormParserError as error:
        raise _malformed(str(error)[:200]) from None


class _Plain:
    def __init__(self, staging: Staging, form: Form) -> None:
        self._name = form.parts[0]
        self._file = staging.new_file()

    def write(self, chunk: bytes) -> None:
        self._file.write(chunk)

    def finish(self) -> Parts:
        return Parts({self._name: self._file.finish()}, {}, {})


class _Multipart:
    def __init__(self, staging: Staging, form: Form, boundary: bytes) -> None:
        if not boundary:
            raise _malformed("its Content-Type has no boundary")
        self._staging, self._form = staging, form
        self._single: dict[str, Path] = {}
        self._weights: dict[str, Path] = {}
        self._assets: dict[str, Path] = {}
        self._asset_bytes = 0
        self._headers: list[list[bytes]] = []
        # Where the part in progress goes, under which key, and its file.
        self._part: tuple[dict[str, Path], str, StagedFile] | None = None
        self._has_ended = False
        self._parser = MultipartParser(
            boundary,
            {
                "on_part_begin": self._headers.clear,
                "on_header_begin": lambda: self._headers.append([b"", b""]),
                "on_header_field": lambda data, start, end: self._extend_header(0, data[start:end]),
                "on_header_value": lambda data, start, end: self._extend_header(1, data[start:end]),
                "on_headers_finished": self._begin_part,
                "on_part_data": self._write_part,
                "on_part_end": self._end_part,
                "on_end": self._end,
            },
        )

    def write(self, chunk: bytes) -> None:
        self._parser.write(chunk)

    def finish(self) -> Parts:
        if not self._has_ended:
            raise _malformed("it ends before its closing boundary")
        form, needed = self._form, self._form.parts[0]
        if needed not in self._single:
            remedy = f"add -F {needed}=@{form.example_file}"
            raise Invalid("invalid_request", f"the {form.what} has no part named `{needed}`; {remedy}")
        return Parts(self._single, self._weights, self._assets)

    def _extend_header(self, side: int, text: bytes) -> None:
        self._headers[-1][side] += text

    def _begin_part(self) -> None:
        headers = {name.lower(): value for name, value in self._headers}
        _, options = parse_options_header(headers.get(b"content-disposition", b""))
        name, file_name = (options.get(key, b"").decode(errors="replace") for key in (b"name", b"filename"))
        form = self._form
        if name not in form.parts:
            raise Invalid(
                "invalid_request",
                f"an {form.what} has no part {quote(name)} ({form.options}); {suggest(name, form.parts)}",
            )
        if name == "assets":
            self._begin_asset(file_name.removeprefix("./"))
            return
        if name == "data" and not file_name:
            raise Invalid("invalid_request", "a `data` part has no file name; send it as -F data=@weights.bin")
        files, key = (self._weights, file_name) if name == "data" else (self._single, name)
        if key in files:
            raise Invalid("invalid_request", f"the {form.what} holds {quote(key)} twice; send it once")
        if len(files) >= _MOST_UPLOAD_FILES:
            raise TooLarge("body_too_large", f"the upload has over {_MOST_UPLOAD_FILES} files; save the weights as one")
        self._part = (files, key, self._staging.new_file())

    def _begin_asset(self, path: str) -> None:
        assets.check_path(path)
        assets.check_limits(len(self._assets) + 1, self._asset_bytes)
        if path in self._assets:
            raise Invalid(
                "invalid_request",
                f"the upload holds the asset {quote(path)} twice; curl drops a file's folder, so give its path, "
                "as in -F 'assets=@1_Pooling/config.json;filename=1_Pooling/config.json'",
            )
        self._part = (self._assets, path, self._staging.new_file())

    def _write_part(self, data: bytes, start: int, end: int) -> None:
        assert self._part is not None
        if self._part[0] is self._assets:
            self._asset_bytes += end - start
            assets.check_limits(len(self._assets), self._asset_bytes)
        self._part[2].write(data[start:end])

    def _end_part(self) -> None:
        assert self._part is not None
        files, key, file = self._part
        files[key] = file.finish()

    def _end(self) -> None:
        self._has_ended = True


def _malformed(detail: str) -> Unreadable:
    return Unreadable("invalid_multipart", f"the multipart body cannot be read ({detail}); send it with curl -F")
