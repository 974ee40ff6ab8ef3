"""Which web pages may reach the server through a visitor's browser, and the CORS headers that tell the browser."""

import ipaddress
import re

from service.core.config import Config
from service.core.errors import Forbidden, quote
from service.http.errors import Headers, Reply

RequestHeaders = dict[bytes, bytes]

_HOST = re.compile(rb"([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:[0-9]*)?")
_HEADER_NAMES = re.compile(rb"[A-Za-z0-9_, -]{1,2000}")
# The User-Agent of PowerShell and of crawlers also begins with Mozilla.
_BROWSER_AGENT = re.compile(rb"Mozilla/(?!.*(PowerShell|compatible;))")
_VARY = (b"vary", b"Origin")
_EXPOSED = (
    b"access-control-expose-headers",
    b"Allow, Content-Disposition, ETag, Location, Retry-After, WWW-Authenticate, X-Device, X-Failures, "
    b"X-Fallback-Reason, X-Files-Bytes, X-Model, X-Model-Version, X-Request-Id, X-Sequence-Turn, X-Warnings, "
    b"X-Requests, Idempotent-Replayed, Server-Timing",
)


class Sites:
    def __init__(self, config: Config, on_loopback: bool) -> None:
        self._origins = frozenset(origin.encode() for origin in config.cors_origins)
        self._hosts = frozenset(host.lower().encode() for host in (*config.allowed_hosts, config.host, "localhost"))
        self._checks_host = b"*" not in self._hosts
        # Off loopback the server cannot know all its host names, so only browsers are checked unless they are listed.
        self._checks_programs = on_loopback or bool(config.allowed_hosts)
        # Callers mostly send one name, which is then checked once.
        self._known_host = b""
        self.shares = bool(self._origins)

    def require_origin(self, headers: RequestHeaders, is_admin: bool) -> None:
        origin = headers.get(b"origin")
        if origin is None:
            # An image or a script that another site embeds has no Origin.
            is_embedded = headers.get(b"sec-fetch-mode") == b"no-cors"
            if not is_embedded or headers.get(b"sec-fetch-site") not in (b"cross-site", b"same-site"):
                return
        else:
            origin, host = origin.lower(), headers.get(b"host", b"").lower()
            if origin in (b"http://" + host, b"https://" + host) or self._is_listed(origin, is_admin):
                return
        raise Forbidden(
            "foreign_origin", "a page on another site may not do this; name its origin in cors_origins on the server"
        )

    def knows_host(self, headers: RequestHeaders) -> bool:
        """Whether the Host header is trusted. This stops DNS rebinding, where a site points its name at this server."""
        host = headers.get(b"host", b"")
        if host == self._known_host or not host or not self._checks_host:
            return True
        # A page of a listed origin may read the reply by any name.
        if not self._checks_programs and (not _is_browser(headers) or self._is_from_listed_origin(headers)):
            return True
        found = _HOST.fullmatch(host.lower())
        name = found[1].removesuffix(b".") if found else b""
        # No site on the internet owns a name without a dot, such as that of an nginx upstream.
        is_local = name.endswith(b".localhost") or (bool(name) and b"." not in name)
        if is_known := is_local or name in self._hosts or _is_address(name):
            self._known_host = host
        return is_known

    def cors_headers(self, headers: RequestHeaders) -> Headers:
        if not self.shares:
            return []
        if not self._is_from_listed_origin(headers):
            return [_VARY]
        origin = headers[b"origin"]
        return [_VARY, (b"access-control-allow-origin", origin if origin.lower() in self._origins else b"*"), _EXPOSED]

    def timing_headers(self, headers: RequestHeaders) -> Headers:
        """Without this, a browser hides Server-Timing from another origin's Performance API."""
        allowed = dict(self.cors_headers(headers)).get(b"access-control-allow-origin")
        return [] if allowed is None else [(b"timing-allow-origin", allowed)]

    def preflight(self, headers: RequestHeaders) -> Reply:
        """Answers a CORS preflight. It is the same for every route, since the real request is checked again."""
        self.require_origin(headers, is_admin=False)
        fields = [
            (b"access-control-allow-methods", b"GET, HEAD, POST, PUT, PATCH, DELETE"),
            (b"access-control-max-age", b"600"),
        ]
        if _HEADER_NAMES.fullmatch(wanted := headers.get(b"access-control-request-headers", b"")):
            fields.append((b"access-control-allow-headers", wanted))
        return Reply(204, fields, b"")

    def _is_from_listed_origin(self, headers: RequestHeaders) -> bool:
        return b"origin" in headers and self._is_listed(headers[b"origin"].lower(), is_admin=False)

    def _is_listed(self, origin: bytes, is_admin: bool) -> bool:
        return (b"*" in self._origins and not is_admin) or (origin in self._origins and origin != b"*")


def foreign_host(headers: RequestHeaders) -> Forbidden:
    host = quote(headers[b"host"].decode("latin-1"))
    return Forbidden(
        "foreign_host",
        f"the server does not answer to the Host {host} without a key; call it by its address, "
        "or add that name to allowed_hosts",
    )


def _is_browser(headers: RequestHeaders) -> bool:
    """Guesses whether a browser sent this. Over plain HTTP, a same-origin GET has no `Origin` or `Sec-Fetch-*`."""
    if b"origin" in headers or b"sec-fetch-site" in headers:
        return True
    if _BROWSER_AGENT.match(headers.get(b"user-agent", b"")):
        return True
    # A browser sends no body without an Origin.
    if headers.get(b"content-length", b"0") != b"0":
        return False
    # A script may replace the User-Agent, but cannot remove these two headers. Node's fetch sends them too, along with
    # a lone Sec-Fetch-Mode, which no script can add.
    return (
        b"accept-language" in headers
        and headers.get(b"connection", b"").lower() == b"keep-alive"
        and b"sec-fetch-mode" not in headers
    )


def _is_address(name: bytes) -> bool:
    """Whether the host is an IP address, which DNS rebinding cannot exploit."""
    try:
        ipaddress.ip_address(name.strip(b"[]").decode())
    except ValueError:
        return False
    return True
