"""The figures in the tables of limits are those in the code."""

import ast
import re

import pytest

from docs import generate
from docs.generate import find
from tests.support.manual import quoted, rows, section
from tests.support.server import ROOT

LIMITS, EDITS, RUNS = ("docs/limits.md", None), ("docs/editing.md", "Limits"), ("docs/running.md", "Limits")
IMAGES = ("docs/images.md", "Limits")
TEXT = ("docs/text.md", "Limits")
UNITS = {"": 1, "KB": 2**10, "MB": 2**20, "GB": 2**30}

# Each entry has a table, the first words of a row, and the constants that the row states.
FIXED = [
    (LIMITS, "URL and headers", "_MOST_HEAD_BYTES"),
    (LIMITS, "An expanded npz", "_MOST_ARRAYS"),
    (LIMITS, "The body of a PATCH", "_CONTROL_BODY_BYTES"),
    (LIMITS, "A prediction's JSON", "_MOST_JSON_GROWTH"),
    (LIMITS, "A tensor's rank", "MAX_RANK"),
    (LIMITS, "The product of an empty", "MAX_EMPTY_EXTENT"),
    (LIMITS, "`sessions` and", "_MOST_POOL_THREADS"),
    (LIMITS, "`timeout_ms`", "LONGEST_TIMEOUT_MS"),
    (LIMITS, "`max_wait_ms`", "LONGEST_WAIT_MS"),
    (LIMITS, "One upload", "_MOST_UPLOAD_FILES"),
    (LIMITS, "A Triton load", "_MOST_LOAD_BYTES MOST_JSON_BYTES MOST_FILES"),
    (LIMITS, "A Triton configuration", "MOST_CONFIG_BYTES MOST_FILE_BYTES"),
    (LIMITS, "Instances", "_MOST_INSTANCES"),
    (LIMITS, "Ignored fields", "_MOST_IGNORED_FIELDS"),
    (LIMITS, "Nodes", "MOST_NODES"),
    (LIMITS, "Nested bodies", "MOST_LEVELS"),
    (LIMITS, "Memory to load", "_MEMORY_PER_MODEL_BYTE"),
    (LIMITS, "Admissions", "_CHILDREN_AT_ONCE"),
    (LIMITS, "A string output", "_MOST_PADDED_CHARACTERS"),
    (LIMITS, "The slowest rate for sending", "LEAST_BYTES_PER_SECOND"),
    (LIMITS, "An idle connection", "KEEP_ALIVE_SECONDS"),
    (LIMITS, "Inputs, outputs and", "_MOST_ENTRIES"),
    (LIMITS, "Calls on one", "_MOST_CALLS_ON_A_CONNECTION"),
    (LIMITS, "Unanswered", "_MOST_IN_FLIGHT _MOST_ON_A_CONNECTION"),
    (LIMITS, "A call's metadata", "MOST_METADATA_BYTES"),
    (LIMITS, "Resets", "_MOST_CONTROL_FRAMES_PER_SECOND"),
    (LIMITS, "Bytes waiting for a client", "_MOST_UNSENT_BYTES"),
    (LIMITS, "Log lines", "_LINES_PER_SECOND"),
    (LIMITS, "Steps of an ensemble", "MOST_ENSEMBLE_STEPS"),
    (LIMITS, "Depth of ensembles", "MOST_NESTING"),
    (LIMITS, "A Python process's calls", "MOST_CALLS"),
    (LIMITS, "A Python version's log", "_MODEL_LINES_PER_SECOND"),
    (LIMITS, "Time for `finalize`", "_FINALIZE_SECONDS"),
    (LIMITS, "Files in a Python", "_MOST_FINGERPRINTED_FILES"),
    (IMAGES, "Images in", "MOST_IMAGES"),
    (IMAGES, "Pixels", "MOST_PIXELS"),
    (IMAGES, "The longer side", "MOST_ASPECT_RATIO"),
    (IMAGES, "Scans", "MOST_JPEG_SCANS"),
    (IMAGES, "Reads", "MOST_READS"),
    (IMAGES, "A side", "MOST_PREPARED_SIDE"),
    (IMAGES, "A version's images", "MOST_PREPARED_IMAGES"),
    (IMAGES, "Threads", "_MOST_DECODING_THREADS _LARGE_PIXELS"),
    (TEXT, "Texts or", "MOST_TEXTS"),
    (TEXT, "Characters", "MOST_CHARACTERS"),
    (TEXT, "Tokens", "MOST_TOKENS"),
    (TEXT, "`tokenizer.json`", "MOST_ASSET_BYTES _GROWTH"),
    (TEXT, "Each other", "_MOST_ASSET_CONFIG_BYTES"),
    (EDITS, "The request", "MAX_EDITS _DEEPEST"),
    (EDITS, "A field", "_LONGEST_REMEMBERED_FIELD"),
    (RUNS, "Turns", "MOST_TURNS"),
    (RUNS, "Steps", "_MOST_STEPS"),
    (RUNS, "Output elements", "_MOST_JSON_ELEMENTS _MOST_GENERATED_ELEMENTS"),
    (RUNS, "Values listed", "_MOST_INSANE_VALUES"),
    (RUNS, "Runs at once", "_CHILDREN_AT_ONCE _MOST_RUNS_WAITING"),
]


def figures(text):
    """Yields each number in the text twice: as it is written, and multiplied by its unit."""
    for power, digits, unit in re.findall(r"(2\^)?(\d[\d,]*)(?: ([KMG]B))?", text):
        number = int(digits.replace(",", ""))
        yield from (2**number,) if power else (number, number * UNITS[unit])


@pytest.mark.parametrize(("table", "start", "constants"), FIXED, ids=[start for _, start, _ in FIXED])
def test_a_fixed_limit_is_as_stated(table, start, constants):
    (stated,) = (row[1] for row in rows(section(*table)) if row[0].startswith(start))
    for name in constants.split():
        assert find(name) in figures(stated), name


@pytest.mark.parametrize("sources", [["OTHER = 1"], ["LIMIT = 1", "LIMIT: int = 2"]], ids=["gone", "ambiguous"])
def test_a_constant_must_have_exactly_one_definition(monkeypatch, sources):
    monkeypatch.setattr(generate, "_modules", lambda: {source: ast.parse(source) for source in sources})
    with pytest.raises(LookupError, match="LIMIT must be defined once"):
        find("LIMIT")


def test_every_limit_in_config_yaml_is_stated_with_its_default():
    config = (ROOT / "config.yaml").read_text()
    names = re.findall(r"(?m)^(\w+):", config[config.index("# Limits") : config.index("# Defaults for each model")])
    assert len(names) > 10
    tables = rows(section(*LIMITS) + section(*RUNS) + section("docs/sequences.md", "Limits and errors"))
    for name in [*names, "max_queue_rows"]:
        first = next((row for row in tables if name in quoted(" ".join(row))), None)
        assert first, f"no table has {name}"
        assert (default := getattr(find("Config")(), name)) == "auto" or default in figures(first[1]), name
