"""Parsed request heads, so that a head which has been seen before is not parsed again."""

import re

from service.transport.request_cycle import ParsedHead, header_lines

_MOST_HEADS = 1024
# Headers that differ from one request to the next, and on which nothing but the reply's id depends.
_VARYING = re.compile(rb"\r\n((?i:traceparent|tracestate|x-request-id|x-routing-key)): ([!-~]++)(?=\r\n)")


class HeadCache:
    """A head's `text` runs from the start of its request to the first CRLF CRLF."""

    def __init__(self) -> None:
        self.exact: dict[bytes, ParsedHead] = {}
        # By their text without the varying values. Each has the names of those.
        self._templates: dict[tuple[bytes, ...], tuple[ParsedHead, list[bytes]]] = {}

    def similar(self, text: bytes) -> ParsedHead | None:
        """Returns the parsed head, if one is known that differs only in the varying values."""
        key, values = _split(text)
        if (found := self._templates.get(key)) is None:
            return None
        head, names = found
        headers, echoed = head.headers.copy(), head.echoed
        headers.update(zip(names, values, strict=True))
        if b"x-request-id" in names:
            echoed = header_lines(*head.route.echoed_headers(headers))
        return ParsedHead(
            head.route,
            head.method,
            head.path,
            head.query,
            headers,
            head.wants_timing,
            head.length,
            head.is_plain,
            echoed,
        )

    def remember(self, text: bytes, head: ParsedHead) -> None:
        # With a leading blank line or a bare LF, `text` might not be exactly the head that the parser saw.
        if not text.startswith(b"POST ") or text.count(b"\n") != text.count(b"\r\n"):
            return
        for heads in (self.exact, self._templates):
            if len(heads) >= _MOST_HEADS:
                heads.clear()
        key, values = _split(text)
        names = [name.lower() for name in key[1::2]]
        if not names:
            self.exact[text] = head
        # Of a header that is sent twice, the parser may have kept the other.
        elif all(text.lower().count(b"\r\n%b:" % name) == 1 for name in names) and values == [
            *map(head.headers.get, names)
        ]:
            self._templates[key] = head, names


def _split(text: bytes) -> tuple[tuple[bytes, ...], list[bytes]]:
    """Returns the text around the varying headers with their names in between, and their values."""
    parts = _VARYING.split(text)
    values = parts[2::3]
    del parts[2::3]
    return tuple(parts), values
