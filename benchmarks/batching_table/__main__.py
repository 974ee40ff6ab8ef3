"""Prints which common models merge and which pad, as the table in docs/batching.md."""

import argparse
from typing import Any

from benchmarks.batching_table.check import checked_batching
from benchmarks.batching_table.files import model_file
from benchmarks.batching_table.models import MODELS


def _cells(batching: dict[str, Any]) -> list[str]:
    if not batching["mergeable"]:
        return ["No", "No", batching["reason"]]
    if batching["paddable"]:
        return ["Yes", "Yes", ""]
    # A model without a free length is not probed for padding.
    reason = batching["reason"].partition("not paddable: ")[2]
    return ["Yes", "No" if reason else "No length", reason]


def main() -> None:
    parser = argparse.ArgumentParser(prog="make batching-table", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(MODELS)}; all by default")
    names = parser.parse_args().names or list(MODELS)
    if unknown := [name for name in names if name not in MODELS]:
        parser.error(f"{unknown[0]} is not one of {', '.join(MODELS)}")
    print("| Model | Export | Merges | Pads | Why not |\n|---|---|---|---|---|")
    for name in names:
        title, source, requests = MODELS[name]
        print(
            "|",
            " | ".join([title, str(source), *_cells(checked_batching(model_file(name), requests))]),
            "|",
            flush=True,
        )


if __name__ == "__main__":
    main()
