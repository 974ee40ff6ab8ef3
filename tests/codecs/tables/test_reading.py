import contextlib
import io
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from service.codecs.tables import csv_text, reading
from service.codecs.tables.formats import ARROW, CSV, PARQUET, TableBody
from service.codecs.tables.reading import decoded_bytes, feeds_from_body
from service.codecs.tables.records import feeds_from_records
from service.core.columns import with_columns
from service.core.errors import ServiceError, TooLarge, Unreadable
from service.core.tensors import Signature, Spec

LIMIT = 2**22


def inputs(**dtypes):
    return Signature(tuple(Spec(name, dtype, ("N", 1)) for name, dtype in dtypes.items()), ())


PEOPLE = inputs(age="int64", monthly_spend="float32", zip="string")
EXPECTED = {"age": [40, -2], "monthly_spend": [1234.5, 0.25], "zip": ["01234", "NA"]}
MATRIX = Signature((Spec("X", "float32", ("N", 2)),), ())


def read(content, signature=PEOPLE, media_type=CSV):
    body = TableBody(content.encode() if isinstance(content, str) else content, media_type, LIMIT)
    decoded_bytes(body)
    return feeds_from_body(body, signature)


def flat(feeds):
    return {name: array.ravel().tolist() for name, array in feeds.items()}


def parquet(table, **options):
    pq.write_table(pa.table(table), file := io.BytesIO(), **options)
    return file.getvalue()


def arrow(table, begin=pa.ipc.new_stream, **options):
    with begin(file := io.BytesIO(), pa.table(table).schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(pa.table(table))
    return file.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        "age,monthly_spend,zip\n40,1234.5,01234\n-2,0.25,NA\n",
        "\ufeffzip,note,Monthly Spend,AGE\r\n01234,x,1234.5,40\r\nNA,,.25,-2",
        "age;monthly_spend;zip\r40;1234,5;01234\r-2;0,25;NA\r",
        "sep=;\nage;monthly_spend;zip\n40;1.234,5;01234\n\u22122;2,5E-01;NA\n;;\n",
        "age;monthly_spend;zip\n+40;1\u202f234,5;01234\n-2.0;0,250;NA\n",
        "age\tmonthly_spend\tzip\n40\t1234.5\t01234\n\n  \n-2\t0.25\tNA\n\n",
        'Customers by age,,\n"Saved, today"\n\nage,monthly_spend,zip\n40,"1,234.5",01234\n,,\n-2,0.25,NA\n',
        "age, monthly_spend, zip\n40, 1234.5, 01234\n-2, 0.25, NA\n",
        '"age","a\nb","monthly_spend","zip"\n"40","x\n""y""","1234.5","01234"\n"-2",5" disk,"0.25","NA"\n',
    ],
)
def test_a_csv_as_people_save_it(text):
    assert flat(read(text)) == EXPECTED


HEADER = "age,monthly_spend,zip\n1,1,a\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("age;monthly_spend;zip\n1;1.234;a\n", "row 1, column 'monthly_spend' holds '1.234', which is ambiguous"),
        ("age;monthly_spend;zip\n1;0,5;a\n1.000;2;a\n", "row 2, column 'age' holds '1.000', which is ambiguous"),
        (HEADER + '1,"1,234",a\n', "row 2, column 'monthly_spend' holds '1,234', which is ambiguous"),
        ("age;monthly_spend;zip\n1;1,234;a\n1;1,234,567;a\n", "row 1, .* '1,234', which is ambiguous"),
        ("age\tmonthly_spend\tzip\n1\t1.234\ta\n1\t1.234.567\ta\n", "row 1, .* '1.234', which is ambiguous"),
        ("age,Age,monthly_spend,zip\n1,2,3,a\n", "'age', 'Age' all match 'age'"),
        ("age,monthly_spent,zip\n1,1,a\n", "the nearest to 'monthly_spend' is 'monthly_spent'"),
        (HEADER + ",1,a\n", "row 2, column 'age' is empty"),
        (HEADER + "1,1,a\n1,1,\n", "row 3, column 'zip' is empty"),
        (HEADER + "1.5,1,a\n1,1,a\n", "row 2, column 'age' is int64 but holds '1.5'"),
        (HEADER + "1,$5,a\n", r"row 2, column 'monthly_spend' is float32 but holds '\$5'"),
        (HEADER + "1,1e39,a\n", "row 2, column 'monthly_spend' .* out of range"),
        (HEADER + "\n \n1,1,5,a\n", "row 2, '1,1,5,a', has 4 cells"),
        (HEADER + '1,1,"a\n1,1,b\n', r"row 2 \(line 3\) has a quotation mark"),
        (HEADER + '1,1,"a\n1,1,"b\n', r"row 2 \(line 3\) has a quotation mark"),
        ('age, monthly_spend, zip\n1, 1, "a"\n', "row 1 has a space before a quotation mark"),
        ((HEADER + "1,1,é\n").encode("cp1252"), "line 3 is not UTF-8"),
        (HEADER.encode("utf-16"), "line 1 is not UTF-8"),
        ("\n\n", "no header"),
        pytest.param("," * 16_384 + "\n", "over 16384 columns", id="wide"),
        pytest.param(HEADER + "a" * 2**22, "row 2 .* is longer than", id="long"),
    ],
)
def test_a_csv_that_could_be_misread_is_refused(text, message):
    with pytest.raises(ServiceError, match=message):
        read(text)


def test_the_other_cells_decide_what_1_234_means():
    floats = inputs(a="float64", b="float64")
    assert flat(read("a;b\n1.234;0.5\n", floats)) == {"a": [1.234], "b": [0.5]}
    assert flat(read("a;b\n1,234;7\n", floats)) == {"a": [1.234], "b": [7]}
    assert flat(read("a\n1,5\n", inputs(a="float64"))) == {"a": [1.5]}


def test_missing_floats_are_nan_even_when_they_fill_a_row():
    feeds = read("b,a\n1,NA\n,\n,2\n", with_columns(MATRIX, ["a", "b"]))
    np.testing.assert_array_equal(feeds["X"], [[np.nan, 1], [np.nan, np.nan], [2, np.nan]])


def test_rows_are_the_same_wherever_a_block_ends(monkeypatch):
    text = "age,monthly_spend,zip\r\n" + "".join(f'{row},1,"é\r\n""{row}"\r\n' for row in range(40))
    for size in range(30, 50):
        monkeypatch.setattr(csv_text, "LONGEST_CSV_ROW_BYTES", size)
        assert flat(read(text))["zip"] == [f'é\r\n"{row}' for row in range(40)]


def test_a_matrix_is_never_filled_in_the_order_of_the_file():
    with pytest.raises(ServiceError, match="give its setting `columns`"):
        read("a,b\n1,2\n", MATRIX)
    with pytest.raises(ServiceError, match=r"has the shape \[2, 1\]"):
        read("X\n1\n2\n", MATRIX)
    assert flat(read("X.1,X.0\n1,2\n", MATRIX)) == {"X": [2, 1]}
    assert read(parquet({"X": [[1, 2], [3, 4]]}), MATRIX, PARQUET)["X"].tolist() == [[1, 2], [3, 4]]
    with pytest.raises(ServiceError, match="row 3, column 'X' is ragged"):
        read(arrow({"X": [[1, 2], [3, 4], [5], [6]]}), MATRIX, ARROW)


@pytest.mark.parametrize(
    ("media_type", "write"),
    [
        (PARQUET, parquet),
        (PARQUET, lambda table: parquet(table, row_group_size=1)),
        (ARROW, arrow),
        (ARROW, lambda table: arrow(table, pa.ipc.new_file, compression="zstd")),
    ],
)
@pytest.mark.parametrize("text", [pa.string(), pa.string_view(), pa.dictionary(pa.int8(), pa.large_string())])
def test_typed_tables_take_the_models_types(media_type, write, text):
    spend = [Decimal("1234.500"), Decimal("0.250")]
    table = {"zip": pa.array(EXPECTED["zip"], text), "x": [{"a": 1}] * 2, "monthly spend": spend, "age": [40.0, -2.0]}
    assert flat(read(write(table), PEOPLE, media_type)) == EXPECTED
    with pytest.raises(ServiceError, match="column 'zip' has the type int64"):
        read(write(table | {"zip": [1234, 1]}), PEOPLE, media_type)
    with pytest.raises(ServiceError, match="row 2, column 'age' is empty"):
        read(write(table | {"age": [1, None]}), PEOPLE, media_type)


def test_a_small_body_that_expands_is_refused():
    zeros, text = {"a": np.zeros(10**6)}, "x" * 2**16
    shared = {"a": pa.DictionaryArray.from_arrays([0] * 1000, [text])}
    delta = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    growing = [pa.DictionaryArray.from_arrays([1], [text, *"a" * count]) for count in range(1, 100)]
    rechecked = pa.DictionaryArray.from_arrays([1], [text * 8, "a"])
    for media_type, content, dtype in [
        (PARQUET, parquet(zeros), "float32"),
        (PARQUET, parquet(shared, store_schema=False), "string"),
        (PARQUET, parquet({"a": [text] * 100}, **delta), "string"),
        (ARROW, arrow({"a": [text * 100]}, compression="zstd"), "string"),
        (ARROW, arrow({"a": pa.nulls(10**7)}), "float32"),
        (ARROW, arrow(shared), "string"),
        (ARROW, arrow({"a": pa.DictionaryArray.from_arrays([0] * 1000, [text.encode(), *[b""] * 999])}), "string"),
        (ARROW, arrow({"a": pa.chunked_array(growing)}, emit_dictionary_deltas=True), "string"),
        (ARROW, arrow({"a": pa.chunked_array([rechecked] * 1000)}, compression="zstd"), "string"),
    ]:
        assert len(content) < LIMIT // 20
        with pytest.raises(TooLarge, match="once decoded"):
            read(content, inputs(a=dtype), media_type)


def test_repeats_in_a_column_of_json_are_refused_before_they_are_expanded(monkeypatch):
    assert flat(read(parquet({"a": pa.array(["{}"], pa.json_())}), inputs(a="string"), PARQUET)) == {"a": ["{}"]}
    content = parquet({"a": pa.chunked_array([pa.array(["1" * 2**16], pa.json_())] * 200)})
    monkeypatch.setattr(reading, "cell_bytes", lambda _: pytest.fail("the column was decoded"))
    with pytest.raises(TooLarge, match="once decoded"):
        read(content, inputs(a="string"), PARQUET)


def test_each_batch_may_have_its_own_categories():
    words = [[f"{letter}{index}" for index in range(100)] for letter in "abc"]
    column = pa.chunked_array([pa.array(each, pa.dictionary(pa.int8(), pa.string())) for each in words])
    assert flat(read(arrow({"a": column}), inputs(a="string"), ARROW)) == {"a": np.ravel(words).tolist()}


@pytest.mark.parametrize(("media_type", "write"), [(PARQUET, parquet), (ARROW, arrow)])
def test_a_damaged_table_gets_an_error_of_ours(media_type, write):
    whole, random = write(EXPECTED), np.random.default_rng(0)
    with pytest.raises(Unreadable):
        read(whole[:-30], PEOPLE, media_type)
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[random.integers(len(whole))] = random.integers(256)
        with contextlib.suppress(ServiceError):
            assert read(bytes(damaged), PEOPLE, media_type).keys() == EXPECTED.keys()


def test_each_record_is_matched_by_its_own_keys():
    first = {"age": 40, "monthly spend": 1234.5, "zip": "01234", "note": {}}
    assert flat(feeds_from_records([first, {"ZIP": "NA", "monthly_spend": "0.25", "age": "-2"}], PEOPLE)) == EXPECTED
    for other, message in [
        ({"age": 1, "zip": "a"}, "row 2: the table has no column 'monthly_spend'"),
        (first | {"age": None}, "row 2, column 'age' is empty"),
        (first | {"zip": 1234}, "row 2, column 'zip' is string but holds 1234"),
    ]:
        with pytest.raises(ServiceError, match=message):
            feeds_from_records([first, other, first], PEOPLE)
