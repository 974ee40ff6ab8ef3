"""The texts of a request, checked and made into a task's input."""

from typing import Any, TypeAlias

import numpy as np

from service.core.errors import Invalid, TooLarge, quote
from service.core.tensors import Tensor

# A text, a pair of texts, or token ids.
Text: TypeAlias = str | tuple[str, str] | Tensor

MOST_TEXTS = 10_000


def as_items(value: Any, field: str, most: int = MOST_TEXTS) -> list[Any]:
    """Returns a field that holds one item or a list of them as a list."""
    items = value if type(value) is list else [value]
    if not items:
        raise Invalid("invalid_request", f"{quote(field)} is empty; send at least one")
    if len(items) > most:
        raise TooLarge("too_many_items", f"{quote(field)} has {len(items)} items; send at most {most} in one request")
    return items


def read_texts(value: Any, field: str) -> list[Text]:
    """Reads one text, or a list of texts and pairs of texts."""
    texts = []
    for index, item in enumerate(as_items(value, field)):
        is_pair = type(item) is list and len(item) == 2 and type(item[0]) is str and type(item[1]) is str
        if type(item) is not str and not is_pair:
            raise wrong_item(field, index, "a string, or a list of two strings for a pair")
        texts.append(tuple(item) if is_pair else item)
    return texts


def read_texts_or_tokens(value: Any, field: str) -> list[Text]:
    """Reads a text, a list of token ids, or a list of either."""
    is_one_array = type(value) is list and value and type(value[0]) is int
    texts = []
    for index, item in enumerate(as_items([value] if is_one_array else value, field)):
        is_array = type(item) is list and set(map(type, item)) == {int} and -(2**31) < min(item) <= max(item) < 2**31
        if type(item) is not str and not is_array:
            raise wrong_item(field, index, "a string, or a list of one or more token ids")
        texts.append(np.array(item, np.int32) if is_array else item)
    return texts


def wrong_item(field: str, index: int, wanted: str) -> Invalid:
    return Invalid("invalid_request", f"item {index} of {quote(field)} is not valid; send {wanted}")


def objects(items: list[Any]) -> Tensor:
    """Returns an array with one element for each item, whatever the items are."""
    return np.fromiter(items, object, len(items))
