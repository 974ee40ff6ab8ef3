import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from service.codecs.oip.config_text import parse_json, parse_pbtxt
from service.core.errors import Invalid

PLAIN = """# Größe: {
max_batch_size: 8
input [ { name: "a#b" data_type: TYPE_INT64 dims: [ -1, 4 ] }, { name: "é" } ]
"""
EXPECTED = {"max_batch_size": 8, "input": [{"name": "a#b", "data_type": "TYPE_INT64", "dims": [-1, 4]}, {"name": "é"}]}
WORDS = [
    "input",
    "dims",
    "reshape",
    "shape",
    "new",
    "name",
    "data_type",
    "-1",
    "99",
    '"s"',
    "'",
    "#",
    "\n",
    *":,;{}[]<>",
]
KEYS = st.sampled_from(["input", "dims", "name", "dataType", "version_policy", "all", "max_batch_size", "new"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=3)


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.encode(),
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.replace("\n", "\r\n").encode(),
        PLAIN.replace("\n", "\r").encode(),
        b"# Gr\xf6\xdfe\n" + PLAIN.encode(),
        rb"max_batch_size:0x8; input: < name: 'a' '#b', data_type: 9 dims: -1 dims: 4 > input { name: '\303\251' }",
    ],
)
def test_every_spelling_reads_alike(content):
    assert parse_pbtxt(content) == (EXPECTED, [])


@pytest.mark.parametrize(
    "field",
    [
        "new: -1.5e+3",
        "new: ENUM,",
        'new: "}" "\\"#"',
        "new: [1, 2];",
        "new {}",
        "new: < max_batch_size: 1 >",
        "new [ { a: [ { b: '[' } ] }, {} ] # }\n",
    ],
)
def test_an_unknown_field_is_named_and_hides_nothing_after_it(field):
    text = f"{field} {PLAIN}".replace("data_type", f"{field} data_type").replace('name: "é"', f'name: "é" {field}')
    assert parse_pbtxt(text.encode()) == (EXPECTED, ["new", "input.new"])


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("new {\n}\nmax_batch_size: 1.5", "3:17"),
        ("input { data_type: TYPE_FP8 }", "TYPE_FP8"),
        ("input { data_type: 99 }", "data_type"),
        ("max_batch_size: 1 max_batch_size: 2", "max_batch_size"),
        ("dynamic_batching {} sequence_batching {}", "sequence_batching"),
        ("new { graph { level: 1 }\nmax_batch_size: 8", "new"),
        ("new:\nmax_batch_size: 8", "2:15"),
        ("name: “curly”", "1:7"),
        ('{"max_batch_size": 8}', "1:1"),
    ],
)
def test_a_mistake_is_refused_by_name_or_place(text, named):
    with pytest.raises(Invalid, match=named):
        parse_pbtxt(text.encode())


def test_json_takes_both_spellings_and_names_only_unknown_fields_that_say_something():
    first = {"name": "a#b", "dataType": "TYPE_INT64", "dims": ["-1", 4], "new": True}
    document = {"maxBatchSize": "8", "input": [first, {"name": "é", "is_shape_tensor": False}], "parameters": {}}
    assert parse_json(json.dumps(document)) == (EXPECTED, ["input.new"])


@given(
    st.lists(st.sampled_from(WORDS)),
    st.dictionaries(KEYS, st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner))),
)
def test_nothing_but_a_refusal_comes_of_nonsense(words, document):
    for parse, source in ((parse_pbtxt, " ".join(words).encode()), (parse_json, json.dumps(document))):
        try:
            shown = parse(source).config
        except Invalid as error:
            shown = error.message
        assert json.dumps(shown, ensure_ascii=False).encode()
