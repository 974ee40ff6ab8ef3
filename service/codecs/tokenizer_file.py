"""Reads tokenizer.json as transformers does, with the changes that the folder's other files make to it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from service.schemas.tasks import TextSteps

_Document = dict[str, Any]
# transformers takes the file as it is for these, and builds the steps of other classes from tokenizer_config.json.
_PLAIN_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")
_UNCASED_BY_DEFAULT = ("BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer", "MPNetTokenizer")
_NORMALIZERS_WITHIN_WORDS = (
    *("BertNormalizer", "Lowercase", "StripAccents", "Strip", "Precompiled", "Nmt"),
    *("NFC", "NFD", "NFKC", "NFKD"),
)


class TokenizerFile(NamedTuple):
    # It neither pads nor truncates.
    json: str
    keeps_end: bool
    # A pattern that matches where a text can be cut without changing the tokens of the other words.
    word_break: str | None


def read_tokenizer(file: Path, steps: TextSteps) -> TokenizerFile:
    document, config = orjson.loads(file.read_bytes()), steps.config
    side = config.truncation_side or (document.get("truncation") or {}).get("direction") or "right"
    document["truncation"] = document["padding"] = None
    if not (config.tokenizer_class or "").startswith(_PLAIN_CLASSES):
        _apply_class(document, steps)
    for token in document.get("added_tokens") or ():
        if (stated := config.added_tokens_decoder.get(token["id"], {})).get("content") == token["content"]:
            token.update({key: stated[key] for key in token.keys() & stated.keys()})
    normalizers = list(_steps(document.get("normalizer")))
    if steps.lower_case and not any(each["type"] == "Lowercase" or each.get("lowercase") for each in normalizers):
        document["normalizer"] = {"type": "Sequence", "normalizers": [{"type": "Lowercase"}, *normalizers]}
    return TokenizerFile(orjson.dumps(document).decode(), side.lower() == "left", _word_break(document))


def _apply_class(document: _Document, steps: TextSteps) -> None:
    config, normalizers = steps.config, list(_steps(document.get("normalizer")))
    name = (config.tokenizer_class or "").removesuffix("Fast")
    stated = {
        "lowercase": name in _UNCASED_BY_DEFAULT or None if config.do_lower_case is None else config.do_lower_case,
        "strip_accents": config.strip_accents,
        "handle_chinese_chars": config.tokenize_chinese_chars,
    }
    for normalizer in normalizers:
        if normalizer["type"] == "BertNormalizer":
            normalizer.update({key: value for key, value in stated.items() if value is not None})
    splitter = document.get("pre_tokenizer") or {}
    if splitter.get("type") == "ByteLevel" and config.add_prefix_space is not None:
        splitter["add_prefix_space"] = config.add_prefix_space
    if name == "XLMRobertaTokenizer" or (not name and steps.model_type == "xlm-roberta"):
        scheme = "never" if config.add_prefix_space is False else "always"
        metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": True}
        document["normalizer"] = next((each for each in normalizers if each["type"] == "Precompiled"), None)
        document["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, metaspace]}


def _word_break(document: _Document) -> str | None:
    normalizers, first = list(_steps(document.get("normalizer"))), next(_steps(document.get("pre_tokenizer")), {})
    kind = first.get("type")
    splits_at_spaces = (
        kind in ("BertPreTokenizer", "Whitespace", "WhitespaceSplit")
        or (kind == "ByteLevel" and first.get("use_regex", True))
        or (kind == "Metaspace" and first.get("split", True))
    )
    stays_within_words = all(
        each["type"] in _NORMALIZERS_WITHIN_WORDS
        or (each.get("pattern"), each.get("content")) == ({"Regex": " {2,}"}, " ")
        for each in normalizers
    )
    has_phrases = any(len(token["content"].split()) > 1 for token in document.get("added_tokens") or ())
    if not splits_at_spaces or not stays_within_words or has_phrases:
        return None
    is_chinese_split = kind == "BertPreTokenizer" and any(each.get("handle_chinese_chars") for each in normalizers)
    return r"(?<=\S) \w" + (r"|[\u4e00-\u9fff]" if is_chinese_split else "")


def _steps(component: _Document | None) -> Iterator[_Document]:
    if component and component["type"] == "Sequence":
        for each in component.get("normalizers") or component.get("pretokenizers") or ():
            yield from _steps(each)
    elif component:
        yield component
