"""Rewords remedies for a model of a Triton repository, which refuses uploads, edits in place and settings.

What finds a fault does not know where the model came from, and an analysis is shared by all models with its file.
"""

import re
from functools import lru_cache

from service.core.errors import ServiceError

_RELOAD = "and load the model again"
_ON_A_COPY = "(for a copy that you push under another name)"
_ON_THE_FILE = f"(run `ortserve edit` on the file in its folder, {_RELOAD})"
# The first rule that matches rewords a remedy. Each remedy ends at a semicolon, or at the next alternative.
_RULES = [
    (r".*PATCH.*state.*", f"add `sequence_batching` with a `state` to its config.pbtxt, {_RELOAD}"),
    (r"the `state` setting", "the `state` in its config.pbtxt"),
    (r'PATCH it with \{"keep_requests": (\d+)\}', r"start the server with ORTSERVE_KEEP_REQUESTS=\1"),
    (r"(?:PATCH|set) `task` to (\w+)", r"start the server with ORTSERVE_TASK=\1"),
    (r"(?:set `provider` to |use `provider: )(\w+)`?", r"start the server with --provider \1"),
    (r"set `device` to auto", f"remove KIND_GPU from its config.pbtxt, {_RELOAD}"),
    (r"raise max_queue_rows", "raise ORTSERVE_MAX_QUEUE_ROWS and any `max_queue_size` in its config.pbtxt"),
    # A repository has no place for these.
    (r".*(?:`samples`|`columns`|`batching`|model's folder with|upload the model again).*", rf"\g<0> {_ON_A_COPY}"),
    (r"the file with assets=inherit", "send tensors"),
    (r".*(?:the edit `|set_input_shapes).*", rf"\g<0> {_ON_THE_FILE}"),
    (r"send each as a multipart.*", "put each beside the model's file under that name"),
    (r"use `ortserve push`", "save the model as one file"),
    (r"upload (?:it )?again", "load the model again"),
    (r"upload (.*?)(?: as `model`( and its weights))?(?: as `data`.*)?(?=, |$)", r"put \1\2 in the version's folder"),
]
# The codes of errors that may hold what a Python model wrote.
_MODELS_OWN_WORDS = ("run_failed", "python_failed", "python_unavailable")
_SEPARATOR = re.compile("(; |, or )")
# What `quote` makes of a user's text, which may be cut short. It has double quotes only around an apostrophe.
_QUOTED = re.compile(r"""(?<!\w)(?:'(?:\\.|[^'\\])*(?:'|\.\.\.)|"[^"']*'[^"]*(?:"|\.\.\.))|\0""")


@lru_cache(maxsize=256)
def reworded(message: str) -> str:
    """Takes "cause; remedy". The cause and all quoted text stay as they are, and a second call changes nothing."""
    quoted: list[str] = []

    def numbered(match: re.Match[str]) -> str:
        quoted.append(match[0])
        return f"\0{len(quoted) - 1}\0"

    cause, semicolon, remedies = _QUOTED.sub(numbered, message).partition("; ")
    text = cause + semicolon + "".join(map(_reworded_remedy, _SEPARATOR.split(remedies)))
    return re.sub(r"\0(\d+)\0", lambda match: quoted[int(match[1])], text)


def for_repository(error: ServiceError) -> ServiceError:
    if error.code in _MODELS_OWN_WORDS or (text := reworded(error.text)) == error.text:
        return error
    return type(error)(error.code, text, error.context, error.remedies)


def _reworded_remedy(remedy: str) -> str:
    if remedy.endswith((_ON_A_COPY, _ON_THE_FILE)):
        return remedy
    for pattern, replacement in _RULES:
        changed, count = re.subn(pattern, replacement, remedy, count=1)
        if count:
            return changed
    return remedy
