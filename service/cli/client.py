"""HTTP calls to a server, with every failure turned into one line."""

import os
import ssl
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from urllib.parse import quote as escape

import httpx
import typer

from service import __version__
from service.cli.keys import find_key
from service.cli.terminal import CliError, warn
from service.core.errors import quote

# Validation and loading may take minutes, and the server has its own limits on them.
_TIMEOUT = httpx.Timeout(None, connect=10)
_NEVER_PROXIED = dict.fromkeys(("all://localhost", "all://127.0.0.1", "all://[::1]"))
_PAUSES_SECONDS = (0.5, 1, 2, 4, 8)
_PATIENT_PAUSES_SECONDS = (0.1, 0.2, *_PAUSES_SECONDS, 15, 15, 15)
_PASSING_CODES = ("store_unavailable", "not_ready")


class _InDoubt(CliError):
    """The request may have been carried out."""


class _Unreachable(CliError):
    """The request was not sent."""


class Refused(CliError):
    """The server's own error."""

    def __init__(self, message: str, status: int, code: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class Client:
    def __init__(self, url: str, key: str | None) -> None:
        self._base = _parse_url(url)
        self._shown_url = str(self._base.copy_with(username=None, password=None))
        self._headers = {"User-Agent": f"ortserve/{__version__}"}
        if key := find_key(key, os.environ):
            self._headers["Authorization"] = f"Bearer {key}"
        self._kept_open: httpx.Client | None = None

    @contextmanager
    def keeping_connections(self) -> Iterator[None]:
        """For many calls in a row, each of which would otherwise read the certificates and connect."""
        with self._open() as self._kept_open:
            try:
                yield
            finally:
                self._kept_open = None

    @contextmanager
    def stream(self, method: str, *path: str, **request: Any) -> Iterator[httpx.Response]:
        """A successful reply, with its body still to be read."""
        route = "/".join(escape(part, safe=":") for part in path)
        try:
            opened = nullcontext(self._kept_open) if self._kept_open else self._open()
            with opened as http, http.stream(method, route, **request) as reply:
                if not reply.is_success:
                    reply.read()
                    raise self._refusal(reply)
                yield reply
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise CliError(
                    f"the certificate of {self._shown_url} is not trusted ({error}); "
                    "call the server by a name on it, and for a private authority set ORTSERVE_CA_FILE"
                ) from None
            raise _Unreachable(
                f"cannot reach {self._shown_url} ({error}); "
                "start it with `ortserve serve`, or name another server with --url or ORTSERVE_URL"
            ) from None
        except httpx.RequestError as error:
            raise _InDoubt(
                f"the connection to {self._shown_url} broke ({error}); check the server's log, and try again"
            ) from None
        except UnicodeEncodeError as error:
            raise typer.BadParameter(f"{quote(error.object)} holds a character that cannot be sent") from None

    def call(self, method: str, *path: str, **request: Any) -> httpx.Response:
        with self.stream(method, *path, **request) as reply:
            reply.read()
        return reply

    def change(
        self, method: str, *path: str, key: str | None = None, headers: dict[str, str] | None = None, **request: Any
    ) -> httpx.Response:
        """Sends a change, and retries it under one Idempotency-Key if in doubt. `content` may be a function."""
        headers, content = (headers or {}) | {"Idempotency-Key": key or str(uuid.uuid4())}, request.pop("content", None)
        pauses, doubt = iter(_PAUSES_SECONDS), None
        while True:
            try:
                body = content() if callable(content) else content
                return self.call(method, *path, headers=headers, content=body, **request)
            except _InDoubt as error:
                doubt = error
            except _Unreachable:
                # A server that has just dropped the request may be starting again.
                if doubt is None:
                    raise
            if (pause := next(pauses, None)) is None:
                raise CliError(f"{doubt}; the change may have been made, with the key {headers['Idempotency-Key']}")
            time.sleep(pause)

    def patient_call(self, method: str, *path: str, unwanted: threading.Event, **request: Any) -> httpx.Response:
        """For a call that is safe to repeat. It outlasts a full queue and a restart, until `unwanted` is set."""
        for pause in _PATIENT_PAUSES_SECONDS:
            try:
                return self.call(method, *path, **request)
            except (_InDoubt, _Unreachable):
                pass
            except Refused as error:
                if error.status != 503:
                    raise
            if unwanted.wait(pause):
                break
        return self.call(method, *path, **request)

    def document(self, reply: httpx.Response, *fields: str) -> dict[str, Any]:
        """The reply's JSON, which must have these fields. Prints its warnings."""
        document = _json_object(reply)
        if not document.keys() >= set(fields):
            raise self.stranger(reply)
        warn(document.get("warnings", []))
        return document

    def stranger(self, reply: httpx.Response) -> CliError:
        moved = f", pointing to {reply.headers['location']}" if reply.has_redirect_location else ""
        return CliError(
            f"{self._shown_url} answered {reply.status_code} {reply.reason_phrase}{moved}, but not as ortserve does; "
            "check --url, and any proxy in front of the server"
        )

    def _open(self) -> httpx.Client:
        trust = _private_authority() or True
        try:
            return httpx.Client(
                base_url=self._base, headers=self._headers, timeout=_TIMEOUT, mounts=_NEVER_PROXIED, verify=trust
            )
        except (ImportError, ValueError, OSError, httpx.InvalidURL) as error:
            raise CliError(f"a proxy or certificate variable is not usable ({error}); correct or unset it") from None

    def _refusal(self, reply: httpx.Response) -> CliError:
        document = _json_object(reply)
        if not document.keys() >= {"error", "code"}:
            stranger = self.stranger(reply)
            return _InDoubt(str(stranger)) if reply.status_code in (502, 503, 504) else stranger
        hint = "; this command takes it from --key or ORTSERVE_ADMIN_KEY" if reply.status_code == 401 else ""
        message = f"{document['error']}{hint} ({reply.status_code} {document['code']})"
        if document["code"] in _PASSING_CODES:
            return _InDoubt(message)
        return Refused(message, reply.status_code, document["code"])


def _private_authority() -> ssl.SSLContext | None:
    if not (file := os.environ.get("ORTSERVE_CA_FILE", "").strip()):
        return None
    try:
        return ssl.create_default_context(cafile=file)
    except OSError as error:
        raise typer.BadParameter(
            f"{quote(file)} cannot be used ({error.strerror}); give the authority's certificate in PEM form",
            param_hint="ORTSERVE_CA_FILE",
        ) from None


def _json_object(reply: httpx.Response) -> dict[str, Any]:
    try:
        document = reply.json()
    except ValueError:
        return {}
    return document if isinstance(document, dict) else {}


def _parse_url(text: str) -> httpx.URL:
    wrong = typer.BadParameter(f"{quote(text)} is not a server's URL; write http://HOST:PORT", param_hint="--url")
    try:
        url = httpx.URL(text.strip() if "://" in text else f"http://{text.strip()}")
        # What the socket module does with a host, and fails on for one such as `a..b`.
        url.host.encode("idna")
    except (httpx.InvalidURL, UnicodeError):
        raise wrong from None
    if url.scheme not in ("http", "https") or not url.host or url.query or not 0 <= (url.port or 0) < 2**16:
        raise wrong
    return url
