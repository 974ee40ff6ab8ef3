"""Every failure that a user can cause or should hear about. Each kind has an HTTP status."""

import errno
from collections.abc import Iterable
from difflib import get_close_matches

# The ways in which a write finds no room.
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_LONGEST_QUOTE = 80
_LONGEST_LIST = 12


class ServiceError(Exception):
    """A failure with a stable code, which docs/reference.md lists, and a text of the form "cause; remedy".

    The text never changes. Callers that know more add it with `within` and `with_remedy`, and `message` joins it all.
    """

    def __init__(self, code: str, text: str, context: tuple[str, ...] = (), remedies: tuple[str, ...] = ()) -> None:
        super().__init__(code, text)
        self.code, self.text, self.context, self.remedies = code, text, context, remedies

    def __str__(self) -> str:
        return self.message

    @property
    def message(self) -> str:
        return " ".join((*self.context, ", or ".join((self.text, *self.remedies))))

    @property
    def cause(self) -> str:
        """The message without its remedies, for a caller that has its own."""
        return " ".join((*self.context, self.text.partition("; ")[0]))

    def within(self, *context: str, kind: "type[ServiceError] | None" = None, code: str = "") -> "ServiceError":
        """A copy, perhaps of another kind or code, whose message begins with these phrases, such as "edit 2:"."""
        return (kind or type(self))(code or self.code, self.text, (*context, *self.context), self.remedies)

    def with_remedy(self, remedy: str) -> "ServiceError":
        """A copy that offers this remedy after the others."""
        return type(self)(self.code, self.text, self.context, (*self.remedies, remedy))


class Unreadable(ServiceError):
    """The request cannot be parsed."""


class Unauthenticated(ServiceError):
    """The key is missing or wrong."""


class Forbidden(ServiceError):
    """No key would make this request allowed."""


class NotFound(ServiceError):
    """No such model, version, alias or route."""


class WrongMethod(ServiceError):
    """The route exists, but not for this method."""


class NotAcceptable(ServiceError):
    """The outputs do not fit the format that was asked for."""


class TooSlow(ServiceError):
    """The client did not send its request in time."""


class Conflict(ServiceError):
    """The state of the server forbids it."""


class Stale(ServiceError):
    """The state is no longer the one that the caller saw."""


class TooLarge(ServiceError):
    """Past a stated limit."""


class Invalid(ServiceError):
    """Parsed, but wrong."""


class Unavailable(ServiceError):
    """The same request may succeed later."""


class DeadlinePassed(ServiceError):
    """The request ran out of time."""


class StoreFull(ServiceError):
    """The store has no room."""


class CallerGone(Exception):
    """Nobody is left to read the answer."""


class StartupError(Exception):
    """The server cannot start as it was told to."""


# nginx's status for a caller that left. It appears only in metrics.
CALLER_GONE = 499

_STATUSES: dict[type[Exception], int] = {
    Unreadable: 400,
    Unauthenticated: 401,
    Forbidden: 403,
    NotFound: 404,
    WrongMethod: 405,
    NotAcceptable: 406,
    TooSlow: 408,
    Conflict: 409,
    Stale: 412,
    TooLarge: 413,
    Invalid: 422,
    Unavailable: 503,
    DeadlinePassed: 504,
    StoreFull: 507,
}


def status_of(error: Exception) -> int:
    return CALLER_GONE if isinstance(error, CallerGone) else _STATUSES.get(type(error), 500)


def without_extra(need: str, extra: str) -> str:
    """The message for a missing optional library. `need` is as in "images need pillow"."""
    return (
        f"{need}, which is not installed; "
        f"install the extra {extra}, as with `pip install '.[{extra}]'` in ortserve's folder"
    )


def as_service_error(error: OSError) -> ServiceError:
    if error.errno in NO_ROOM:
        return StoreFull("store_full", "the store or its cache is full; delete versions, or give it more room")
    return Unavailable("store_unavailable", f"the store cannot be used ({error.strerror}); check it, and try again")


def deadline_passed() -> DeadlinePassed:
    return DeadlinePassed("deadline_exceeded", "the request's deadline passed; send less, or raise timeout_ms")


def shut_down() -> Unavailable:
    return Unavailable("not_ready", "the server shut down before this was done; send it again")


def quote(value: object) -> str:
    """A user's value for a message: escaped, and cut short."""
    try:
        text = repr(value[:_LONGEST_QUOTE] if isinstance(value, str | list) else value)
    except RecursionError:
        return "a deeply nested value"
    return text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "..."


def listing(values: Iterable[object]) -> str:
    items = list(values)
    shown = ", ".join(quote(item) for item in items[:_LONGEST_LIST])
    more = len(items) - _LONGEST_LIST
    return f"{shown} and {more} more" if more > 0 else shown or "none"


def nearest(word: object, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_folded = {name.lower(): name for name in known}
    matches = get_close_matches(str(word)[:200].lower(), by_folded, n=1, cutoff=cutoff)
    return by_folded[matches[0]] if matches else None


def suggest(word: object, known: Iterable[str]) -> str:
    """The remedy for an unknown name: the nearest valid one, or all of them."""
    names = list(known)
    match = nearest(word, names)
    return f"did you mean {quote(match)}?" if match else f"use one of: {listing(names)}"
