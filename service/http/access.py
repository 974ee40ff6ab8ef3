"""Who may predict, and who may change models."""

import hashlib
import hmac
from typing import Literal

from service.core.config import Config
from service.core.errors import Forbidden, Unauthenticated, Unavailable
from service.http.requester import Requester
from service.http.sites import RequestHeaders, Sites, foreign_host


class Access:
    def __init__(self, config: Config, on_loopback: bool) -> None:
        # Digests, so that a comparison's time does not even depend on a key's length.
        self._admin = [_digest(key.encode()) for key in config.admin_key]
        self._predict = [_digest(key.encode()) for key in config.predict_key]
        self._any = self._predict + self._admin
        self.sites = Sites(config, on_loopback)
        self._on_loopback = on_loopback
        self._read_only = config.read_only

    def require_predict(self, headers: RequestHeaders) -> None:
        if not self._predict:
            self.require_site(headers)
            return
        self.sites.require_origin(headers, is_admin=False)
        if not _holds_key(headers, self._any):
            raise _no_key("predict_key")

    def key_of(self, headers: RequestHeaders) -> bytes:
        """Returns the digest of the caller's key, or b"" for other tokens, which a gateway may keep changing."""
        return next((digest for digest in self._any if _holds_key(headers, [digest])), b"")

    def kind_of_key(self, headers: RequestHeaders) -> Literal["none", "wrong", "predict", "admin"]:
        if _holds_key(headers, self._admin):
            return "admin"
        if _holds_key(headers, self._predict):
            return "predict"
        return "wrong" if b"authorization" in headers else "none"

    def require_site(self, headers: RequestHeaders) -> None:
        """Guards routes that need no key, but that a page on another site must not read."""
        self.sites.require_origin(headers, is_admin=False)
        if not self.sites.knows_host(headers) and not _holds_key(headers, self._any):
            raise foreign_host(headers)

    def not_ready(self, headers: RequestHeaders, reason: str) -> Unavailable:
        """Returns the error of a readiness probe. The reason names models, so other sites do not get it."""
        try:
            self.require_site(headers)
        except Forbidden as error:
            reason = f"the server is not ready, and does not say why, since {error.message}"
        return Unavailable("not_ready", reason)

    def require_admin(self, requester: Requester) -> None:
        headers = requester.headers
        self.sites.require_origin(headers, is_admin=True)
        if self._admin:
            if _holds_key(headers, self._admin):
                return
            if _holds_key(headers, self._predict):
                raise Forbidden("admin_required", "this key may only predict; send the admin key")
            raise _no_key("admin_key")
        if not self._on_loopback:
            raise _needs_admin_key("on a server bound to loopback")
        if sign := requester.sign_of_proxy:
            raise _needs_admin_key(f"for direct calls, and {sign} is the sign of a proxy")
        if not requester.is_own_user:
            raise _needs_admin_key("for the user that the server runs as, and the calling socket is not that user's")
        if not self.sites.knows_host(headers):
            raise foreign_host(headers)

    def is_admin(self, requester: Requester) -> bool:
        try:
            self.require_admin(requester)
        except (Forbidden, Unauthenticated):
            return False
        return True

    def require_change(self, requester: Requester) -> None:
        if self._read_only and not self._admin:
            # Advice to set an admin key would only lead to the refusal below.
            self.require_site(requester.headers)
        else:
            self.require_admin(requester)
        if self._read_only:
            raise Forbidden("read_only", "the server is read-only; start it without --read-only to change models")


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _holds_key(headers: RequestHeaders, digests: list[bytes]) -> bool:
    scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
    offered = _digest(key.strip())
    return scheme.lower() == b"bearer" and sum(hmac.compare_digest(offered, digest) for digest in digests) > 0


def _needs_admin_key(where: str) -> Forbidden:
    return Forbidden(
        "admin_required",
        f"without an admin key this works only {where}; "
        "set ORTSERVE_ADMIN_KEY on the server, and send it as `Authorization: Bearer KEY`",
    )


def _no_key(setting: str) -> Unauthenticated:
    return Unauthenticated(
        "invalid_key", f"the key is missing or wrong; send the server's {setting} as `Authorization: Bearer KEY`"
    )
