import math

import pytest

from service.cli.editing.edit_file import read_edit_file
from service.cli.terminal import CliError

CLEAN = "- op: set_input_shapes\n  shapes:\n    x: [N, 4, null]\n"


@pytest.fixture
def read(tmp_path):
    def read(content, name="edits.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_edit_file(tmp_path / name)

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.encode("utf-16"),
        f"# a comment\n---\nedits:\n{CLEAN.replace('null', '~')}...\n",
        '[{"op": "set_input_shapes", "shapes": {"x": ["N", 4, null]}}]',
    ],
)
def test_files_as_people_save_them(read, content):
    assert read(content) == {"edits": [{"op": "set_input_shapes", "shapes": {"x": ["N", 4, None]}}]}


def test_scalars_are_those_of_yaml_1_2(read):
    found = read("[y, no, on, 1e-3, -.5, 007, 1_000, 12:30, 2026-01-01, '5', 5, True, -.inf, {7: a, null: b}]")["edits"]
    assert found[:9] == ["y", "no", "on", 0.001, -0.5, "007", "1_000", "12:30", "2026-01-01"]
    assert found[9:] == ["5", 5, True, -math.inf, {"7": "a", "null": "b"}]


def test_an_alias_repeats_a_value(read):
    assert read("[&shape [N, 4], *shape]") == {"edits": [["N", 4], ["N", 4]]}


@pytest.mark.parametrize(
    ("content", "name", "words"),
    [
        (f"{CLEAN}    'x': [1]\n", "e.yaml", "on line 4"),
        ("op: optimize\nop: quantize\n", "e.yaml", "'op' is given twice"),
        ('{"edits": [], "edits": []}', "e.json", "'edits' is given twice"),
        ("[1,]", "e.json", "not valid JSON"),
        ("\n# nothing\n", "e.yaml", "holds no edits"),
        ("- op: optimize\n\tx: 1", "e.yaml", "near line 2"),
        ("[]\n---\n[]", "e.yaml", "not valid YAML .but found another document"),
        ("[[?, 4]]", "e.yaml", "write null"),
        ("- name: !x", "e.yaml", "in quotes"),
        ("[1e999]", "e.yaml", "out of range"),
        ("&a [*a]", "e.yaml", "e.yaml"),
        ("- &a0 [x]\n" + "".join(f"- &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "e.yaml", "aliases"),
        ("- caf\xe9".encode("latin-1"), "e.yaml", "UTF-8"),
    ],
)
def test_refusals(read, content, name, words):
    with pytest.raises(CliError, match=words):
        read(content, name)
