"""Peeks at the start and end of a body before it is parsed. The result is a hint, and the parser decides."""

import re
from urllib.parse import parse_qsl

from service.core.settings import LONGEST_TIMEOUT_MS

_END_BYTES = 512
# A field whose value is a plain string, a number, or a list of plain strings. Backtracking would be exponential.
_FIELD = rb'\s*+"(\w++)"\s*+:\s*+("[^"\\]*+"|[0-9.eE+-]++|\[(?:\s*+"[^"\\]*+"\s*+,?+)++\s*+\])\s*+'
_FIELDS = re.compile(_FIELD)
# Only fields that no other value encloses: an input may be named `model` too.
_LEADING = re.compile(rb"\s*\{(?:%b,)+" % _FIELD)
_TRAILING = re.compile(rb"(?:,%b)+\}\s*$" % _FIELD)
# That search starts again at every comma among the numbers, so the usual end of a body is ruled out first.
_ENDS_WITH_INPUTS = re.compile(rb"(?:\}|[0-9\]]\])\}\s*$")


def peek(query: bytes, body: bytes = b"") -> dict[str, str]:
    """The query's fields, and the simple ones that stand before or after `inputs` in a JSON body."""
    fields: dict[str, str] = {}
    tail = body[-_END_BYTES:]
    may_trail = b'"' in tail and not _ENDS_WITH_INPUTS.search(tail[-8:])
    for found in (_LEADING.match(body, 0, _END_BYTES), _TRAILING.search(tail) if may_trail else None):
        for name, value in _FIELDS.findall(found[0]) if found else ():
            fields[name.decode()] = value.strip(b'"').decode(errors="replace")
    if query:
        fields.update(parse_qsl(query.decode("utf-8", "replace")))
    return fields


def peeked_timeout(fields: dict[str, str]) -> float | None:
    try:
        timeout = float(fields.get("timeout_ms", ""))
    except ValueError:
        return None
    return timeout if 0 < timeout <= LONGEST_TIMEOUT_MS else None
