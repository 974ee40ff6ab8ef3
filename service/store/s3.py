"""Requests to S3, which fail with OSError. The only importer of obstore."""

import errno
import re
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError
from obstore.store import S3Store

from service.store.s3_address import Address

# No request but a blob's takes longer, with its retries. The lease of a sweep relies on this.
LONGEST_REQUEST_SECONDS = 10

_ATTEMPT = timedelta(seconds=6)
_RETRIES: Any = {
    "max_retries": 3,
    "retry_timeout": timedelta(seconds=3),
    "backoff": {"init_backoff": timedelta(seconds=0.05), "max_backoff": timedelta(seconds=0.5), "base": 2},
}
_PART_BYTES = 2**23
_MOST_PARTS = 9000
_NO_ROOM = re.compile(r"QuotaExceeded|StorageFull|InsufficientStorage|507 Insufficient")


class S3:
    def __init__(self, address: Address) -> None:
        self._small = _client(address, _RETRIES, timeout=_ATTEMPT)
        # A blob may take any time, as long as it moves.
        patient = _RETRIES | {"retry_timeout": timedelta(minutes=3)}
        self._large = _client(address, patient, timeout=timedelta(days=1), read_timeout=timedelta(seconds=60))

    def read(self, key: str) -> bytes | None:
        found = self.read_tagged(key)
        return None if found is None else found[0]

    def read_tagged(self, key: str) -> tuple[bytes, str] | None:
        try:
            with _translated():
                reply = self._small.get(key)
                tag = reply.meta["e_tag"] or ""
                return bytes(reply.bytes()), tag
        except FileNotFoundError:
            return None

    def size(self, key: str) -> int | None:
        try:
            with _translated():
                return self._small.head(key)["size"]
        except FileNotFoundError:
            return None

    def times(self, folder: str) -> dict[str, float]:
        """When each key under the folder was written, by the store's own clock."""
        with _translated():
            return {each["path"]: each["last_modified"].timestamp() for each in self._small.list(folder).collect()}

    def create(self, key: str, content: bytes) -> bool:
        writer = uuid.uuid4().hex
        with _translated():
            try:
                self._small.put(key, content, mode="create", attributes={"writer": writer})
            except (AlreadyExistsError, PreconditionError):
                # If the reply to a write was lost, its retry finds the key taken by that very write.
                try:
                    attributes = self._small.get(key).attributes
                except FileNotFoundError:
                    return False
                return writer in attributes.values()
        return True

    def swap(self, key: str, content: bytes, tag: str) -> bool:
        """False unless the object still has this ETag."""
        with _translated():
            try:
                self._small.put(key, content, mode={"e_tag": tag})
            except (AlreadyExistsError, PreconditionError):
                return False
        return True

    def replace(self, key: str, content: bytes) -> None:
        with _translated():
            self._small.put(key, content, use_multipart=False)

    def delete(self, keys: Collection[str]) -> None:
        for key in keys:
            try:
                with _translated():
                    self._small.delete(key)
            except FileNotFoundError:
                continue

    def upload(self, key: str, file: Path) -> None:
        part_bytes = max(_PART_BYTES, file.stat().st_size // _MOST_PARTS)
        with _translated():
            self._large.put(key, file, chunk_size=part_bytes, max_concurrency=4)

    def download(self, key: str, write: Callable[[bytes], object]) -> bool:
        try:
            with _translated():
                for piece in self._large.get(key).stream(min_chunk_size=2**20):
                    write(bytes(piece))
        except FileNotFoundError:
            return False
        return True


def _client(address: Address, retries: Any, **timeouts: timedelta) -> S3Store:
    # All spelled out, since obstore fills whatever is left from AWS_* variables.
    config: Any = {
        "region": address.region,
        "endpoint": address.endpoint,
        "aws_endpoint_url_s3": address.endpoint,
        "virtual_hosted_style_request": address.is_virtual_hosted,
        "conditional_put": "etag",
        "disable_bulk_delete": True,
        "skip_signature": address.credentials == "anonymous",
    }
    options: Any = {"allow_http": address.endpoint.startswith("http://"), **timeouts}
    # With a provider, obstore looks nowhere else: not at a metadata service either.
    keys: Any = {"access_key_id": "", "secret_access_key": "", "expires_at": None, **address.keys}
    provider = None if address.credentials == "platform" else lambda: keys
    with _translated():
        return S3Store(
            address.bucket,
            prefix=address.prefix or None,
            config=config,
            client_options=options,
            retry_config=retries,
            credential_provider=provider,
        )


@contextmanager
def _translated() -> Iterator[None]:
    """Keeps only the gist of an error, whose text may quote a signed request with its token."""
    try:
        yield
    except FileNotFoundError as error:
        if "NoSuchBucket" in str(error):
            raise OSError(errno.EIO, "the bucket does not exist") from None
        raise FileNotFoundError(errno.ENOENT, "S3 answered 404") from None
    except BaseError as error:
        raise _gist(str(error)) from None


def _gist(text: str) -> OSError:
    code = re.search(r"<Code>(\w{1,60})</Code>", text)
    status = re.search(r"\b([345]\d\d) [A-Z][a-z]+", text)
    if _NO_ROOM.search(text):
        return OSError(errno.ENOSPC, "the bucket is full")
    if code or status:
        answer = " ".join(found[1] for found in (status, code) if found)
        kind = {"401": errno.EACCES, "403": errno.EACCES, "501": errno.ENOTSUP}.get(answer[:3], errno.EIO)
        return OSError(kind, f"S3 answered {answer}")
    for sign, meaning in (
        ("timed ?out", "S3 did not answer in time"),
        ("certificate", "the endpoint's certificate is not trusted"),
        ("redirect", "the bucket is in another region"),
    ):
        if re.search(sign, text, re.IGNORECASE):
            return OSError(errno.EIO, meaning)
    return OSError(errno.EIO, "S3 cannot be reached")
