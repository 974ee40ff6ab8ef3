"""Who may predict, and who may change models."""

import hashlib
import hmac
import re

from service.config import Config
from service.errors import Forbidden, Unauthenticated

RequestHeaders = dict[bytes, bytes]

_LOOPBACK_HOST = re.compile(rb"(localhost|[a-z0-9.-]+\.localhost|127(\.[0-9]+){3}|\[::1\])(:[0-9]+)?", re.IGNORECASE)


class Access:
    def __init__(self, config: Config, on_loopback: bool) -> None:
        # Digests, so that a comparison's time does not even depend on a key's length.
        self._admin = [_digest(key.encode()) for key in config.admin_key]
        self._predict = [_digest(key.encode()) for key in config.predict_key]
        self._on_loopback = on_loopback
        self._read_only = config.read_only

    def require_predict(self, headers: RequestHeaders) -> None:
        if self._predict and not _holds_key(headers, self._predict + self._admin):
            raise _no_key("predict_key")

    def require_admin(self, headers: RequestHeaders) -> None:
        if b"origin" in headers and not self._is_own_origin(headers):
            raise Forbidden("foreign_origin", "a page on another site may not do this; call the server directly")
        if self._admin:
            if _holds_key(headers, self._admin):
                return
            if _holds_key(headers, self._predict):
                raise Forbidden("admin_required", "this key may only predict; send the admin key")
            raise _no_key("admin_key")
        is_forwarded = any(name == b"forwarded" or name.startswith(b"x-forwarded-") for name in headers)
        if is_forwarded or not self._on_loopback:
            raise Forbidden(
                "admin_required",
                "without an admin key this works only on a server bound to loopback, and not through a proxy; "
                "set ORTSERVE_ADMIN_KEY on the server, and send it as `Authorization: Bearer KEY`",
            )

    def is_admin(self, headers: RequestHeaders) -> bool:
        try:
            self.require_admin(headers)
        except (Forbidden, Unauthenticated):
            return False
        return True

    def require_change(self, headers: RequestHeaders) -> None:
        self.require_admin(headers)
        if self._read_only:
            raise Forbidden("read_only", "the server is read-only; start it without --read-only to change models")

    def _is_own_origin(self, headers: RequestHeaders) -> bool:
        host = headers.get(b"host", b"").lower()
        if headers[b"origin"].lower() not in (b"http://" + host, b"https://" + host):
            return False
        # Any site can point its own name at 127.0.0.1, so where no key stands guard the name must be ours too.
        return bool(self._admin or not self._on_loopback or _LOOPBACK_HOST.fullmatch(host))


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _holds_key(headers: RequestHeaders, digests: list[bytes]) -> bool:
    scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
    offered = _digest(key.strip())
    return scheme.lower() == b"bearer" and sum(hmac.compare_digest(offered, digest) for digest in digests) > 0


def _no_key(setting: str) -> Unauthenticated:
    return Unauthenticated(
        "invalid_key", f"the key is missing or wrong; send the server's {setting} as `Authorization: Bearer KEY`"
    )
