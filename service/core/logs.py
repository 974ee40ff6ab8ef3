"""Structured logs on standard error: one event a line, with its fields."""

import json
import logging
import sys
from collections.abc import Iterable
from datetime import UTC, datetime
from urllib.parse import quote, unquote, unquote_plus

_logger = logging.getLogger("ortserve")
# Messages cut long values short, so a key is recognized by this many of its first characters.
_TELLING_CHARACTERS = 12
_MASK = "[key]"
_secrets: list[str] = []


def debug(event: str, **fields: object) -> None:
    _logger.debug(event, extra={"fields": fields})


def info(event: str, **fields: object) -> None:
    _logger.info(event, extra={"fields": fields})


def warning(event: str, **fields: object) -> None:
    _logger.warning(event, extra={"fields": fields})


def error(event: str, cause: BaseException | None = None, /, **fields: object) -> None:
    _logger.error(event, exc_info=cause, extra={"fields": fields})


def hide(keys: Iterable[str]) -> None:
    """Masks these keys in all later log lines, wherever in a request they were put by mistake."""
    forms = {form for key in keys for form in (key, quote(key, safe=""), unquote(key), unquote_plus(key))}
    _secrets[:] = sorted(forms | {repr(form)[1:-1] for form in forms}, key=len, reverse=True)


def _without_keys(value: object) -> object:
    if isinstance(value, dict):
        return {_without_keys(key): _without_keys(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_keys(item) for item in value]
    return masked(value) if isinstance(value, str) else value


def masked(text: str) -> str:
    """Returns the text without the keys that were given to `hide`."""
    for head in {secret[:_TELLING_CHARACTERS]: None for secret in _secrets}:
        rests = [secret[len(head) :] for secret in _secrets if secret.startswith(head)]
        start = 0
        while (start := text.find(head, start)) >= 0:
            after = text[start + len(head) :]
            text = text[:start] + _MASK + after[max(_common_length(after, rest) for rest in rests) :]
            start += len(_MASK)
    return text


def _common_length(left: str, right: str) -> int:
    return next((n for n, (a, b) in enumerate(zip(left, right, strict=False)) if a != b), min(len(left), len(right)))


class _Formatter(logging.Formatter):
    """Both forms write values as JSON, so a user's text cannot break a line or colour a terminal."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level, event = record.levelname.lower(), record.getMessage()
        fields = {key: value for key, value in getattr(record, "fields", {}).items() if value is not None}
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        if _secrets:
            fields = {key: _without_keys(value) for key, value in fields.items()}
            event = event if record.name == _logger.name else masked(event)
        if self._as_json:
            return json.dumps({"time": time, "level": level, "event": event, **fields}, default=str)
        pairs = (f"{key}={json.dumps(value, default=str)}" for key, value in fields.items())
        return " ".join((time, f"{level:7}", json.dumps(event)[1:-1], *pairs))


def configure(level: str, form: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(as_json=form == "json" or (form == "auto" and not sys.stderr.isatty())))
    logging.basicConfig(handlers=[handler], level=max(logging.WARNING, _number(level)), force=True)
    logging.captureWarnings(True)
    _logger.setLevel(_number(level))


def _number(level: str) -> int:
    return logging.getLevelNamesMapping()[level.upper()]
