"""`python -m benchmarks.without_shortcut serve ...` is ortserve, without the shortcut that VARIABLE names."""

import os
from pkgutil import resolve_name

from service.cli.main import main

VARIABLE = "WITHOUT_SHORTCUT"
# The class, the attribute that turns the shortcut off, and the loads that it is meant for.
SHORTCUTS = {
    "Skipping ASGI": ("transport.http_protocol:HttpProtocol", "_ordinary_head", "1", "64"),
    "Parsing equal heads once": ("transport.head_cache:HeadCache", "remember", "1", "64"),
    "Parsing a small body without a task": ("protocols.routes:Route", "is_plain", "1", "64"),
    "Inline batches": ("models.onnx:OnnxServable", "inline_rows", "1", "64"),
    "Converting and encoding JSON together": ("protocols.native.route:", "JsonPrediction", "64"),
    "Polling for a prompt caller": ("transport.polling:Polling", "answered", "1"),
    "Skipping ASGI for a large body": ("protocols.routes:Route", "may_buffer", "image"),
}


def _turn_off(owner: str, name: str) -> None:
    subject = resolve_name(f"service.{owner}")
    present = getattr(subject, name)
    off = present.__base__ if isinstance(present, type) else 0 if isinstance(present, property) else lambda *_: None
    setattr(subject, name, off)


if __name__ == "__main__":
    if shortcut := os.environ[VARIABLE]:
        _turn_off(*SHORTCUTS[shortcut][:2])
    main()
