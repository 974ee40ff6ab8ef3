"""The figures in the tables of limits are those in the code."""

import re
from importlib import import_module

import pytest

from service.config import Config
from tests.support.manual import quoted, rows, section
from tests.support.server import ROOT

DEFAULTS = Config()
LIMITS, EDITS, RUNS = ("docs/limits.md", None), ("docs/editing.md", "Limits"), ("docs/running.md", "Limits")
UNITS = {"": 1, "KB": 2**10, "MB": 2**20, "GB": 2**30}

# A table, how a row begins, and the constants in `service` that the row states.
FIXED = [
    (LIMITS, "URL and headers", "api.connection._MOST_HEAD_BYTES"),
    (LIMITS, "What an npz expands to", "wire.npy._MOST_ARRAYS"),
    (LIMITS, "A PATCH or alias body", "api.models._CONTROL_BODY_BYTES"),
    (LIMITS, "A prediction's JSON", "wire.request._MOST_EXPANSION"),
    (LIMITS, "A tensor's rank", "wire.limits.MAX_RANK"),
    (LIMITS, "The other dimensions", "wire.limits.MAX_EMPTY_EXTENT"),
    (LIMITS, "`sessions` or", "serving.placement._MOST_THREADS"),
    (LIMITS, "`timeout_ms`", "settings.LONGEST_TIMEOUT_MS settings.LONGEST_WAIT_MS"),
    (LIMITS, "One upload", "api.uploads._MOST_PARTS"),
    (LIMITS, "A load's body", "api.v2.repository._MOST_LOAD_BYTES wire.protocol.load_request.MOST_JSON_BYTES"),
    (LIMITS, "A load's body", "catalog.triton.sent_files.MOST_FILES"),
    (LIMITS, "A Triton configuration", "catalog.triton.configuration.MOST_CONFIG_BYTES"),
    (LIMITS, "A Triton configuration", "catalog.triton.configuration.MOST_LABEL_BYTES"),
    (LIMITS, "A configuration's", "catalog.triton.configuration._MOST_INSTANCES"),
    (LIMITS, "A configuration's", "catalog.triton.configuration._MOST_NAMED_FIELDS"),
    (LIMITS, "Nodes", "graph.size.MOST_NODES"),
    (LIMITS, "Bodies within", "graph.size.MOST_LEVELS"),
    (LIMITS, "Time and memory", "lab.launcher._MEMORY_PER_MODEL_BYTE"),
    (LIMITS, "Admissions", "lab.launcher._CHILDREN_AT_ONCE"),
    (LIMITS, "A string output", "wire.npy._MOST_PADDED_CHARACTERS"),
    (LIMITS, "A body, of any", "api.pace.LEAST_BYTES_PER_SECOND"),
    (LIMITS, "An idle connection", "api.pace.KEEP_ALIVE_SECONDS"),
    (LIMITS, "Inputs, outputs and", "api.grpc.codec._MOST_ENTRIES"),
    (LIMITS, "Calls on a", "api.grpc.server._MOST_CALLS_ON_A_CONNECTION api.grpc.infer._MOST_IN_FLIGHT"),
    (LIMITS, "Log lines", "api.failure_log._LINES_PER_SECOND"),
    (EDITS, "The request", "edits.MAX_EDITS edits._DEEPEST"),
    (EDITS, "A field", "edits._LONGEST_REMEMBERED_FIELD"),
    (RUNS, "Turns", "runs.MOST_TURNS"),
    (RUNS, "Steps", "lab.run.running._MOST_STEPS"),
    (RUNS, "Output elements", "lab.run.running._MOST_JSON_ELEMENTS lab.run.feeding._MOST_GENERATED_ELEMENTS"),
    (RUNS, "Values listed", "lab.run.running._MOST_INSANE_VALUES"),
    (RUNS, "Runs at once", "lab.launcher._CHILDREN_AT_ONCE lab.launcher._MOST_RUNS_WAITING"),
]


def figures(text):
    """Each as it is written, and with its unit applied."""
    for power, digits, unit in re.findall(r"(2\^)?(\d[\d,]*)(?: ([KMG]B))?", text):
        number = int(digits.replace(",", ""))
        yield from (2**number,) if power else (number, number * UNITS[unit])


@pytest.mark.parametrize(("table", "start", "constants"), FIXED, ids=[start for _, start, _ in FIXED])
def test_a_fixed_limit_is_as_stated(table, start, constants):
    (stated,) = (row[1] for row in rows(section(*table)) if row[0].startswith(start))
    for module, _, name in (constant.rpartition(".") for constant in constants.split()):
        assert getattr(import_module(f"service.{module}"), name) in figures(stated)


def test_every_limit_in_config_yaml_is_stated_with_its_default():
    config = (ROOT / "config.yaml").read_text()
    names = re.findall(r"(?m)^(\w+):", config[config.index("# Limits") : config.index("# Defaults for each model")])
    assert len(names) > 10
    tables = rows(section(*LIMITS) + section(*RUNS) + section("docs/sequences.md", "Limits and errors"))
    for name in [*names, "max_queue_rows"]:
        first = next((row for row in tables if name in quoted(" ".join(row))), None)
        assert first, f"no table has {name}"
        assert (default := getattr(DEFAULTS, name)) == "auto" or default in figures(first[1]), name
