"""Reads a file of edits, in YAML or JSON."""

from pathlib import Path
from typing import Any

from service.cli.terminal import CliError
from service.core.errors import ServiceError
from service.core.yaml_file import YamlError, read_yaml

_FORM = "a list such as `- op: optimize`"


def read_edit_file(file: Path) -> Any:
    """Returns the file as the body of an edit request. The file may hold just the list of edits."""
    from service.codecs.json_text import parse_document

    try:
        is_json = file.suffix.lower() == ".json"
        document = parse_document(file.read_bytes(), is_file=True) if is_json else read_yaml(file, _FORM)
    except YamlError as error:
        raise CliError(str(error)) from None
    except ServiceError as error:
        raise CliError(f"in {file}, {error}") from None
    if document is None:
        raise CliError(f"{file} holds no edits; write {_FORM}, or `[]` for none")
    return {"edits": document} if isinstance(document, list) else document
