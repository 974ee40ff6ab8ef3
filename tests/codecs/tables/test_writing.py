import csv
import io

import numpy as np
import pytest

from service.codecs.tables.formats import CSV
from service.codecs.tables.writing import encode_table, outputs_table
from service.core.errors import NotAcceptable


def written(outputs):
    return encode_table(outputs_table(outputs), CSV).decode()


def test_wide_outputs_and_maps_get_a_column_for_each_value():
    outputs = {"y": np.array([[-1]]), "p": np.array([[0.1, -2]], np.float32), "m": [{"no": 0.25, 7: 0.75}]}
    assert written(outputs) == "y,p.0,p.1,m.no,m.7\n-1,0.1,-2,0.25,0.75\n"


def test_text_never_runs_as_a_formula_and_all_else_is_unchanged():
    formulas = ["=1+1", "+A1", "-1+A1", "@SUM(A1)", "\t=1", "\r=1", " =1", '=HYPERLINK("x","y")']
    others = ["01234", "-5", "-1,5", "+3e-2", "-", "a=b", 'a "b"\nc', "", "é", "'x"]
    rows = csv.reader(io.StringIO(written({"=x": np.array(formulas + others, object)}), newline=""))
    assert [cell for (cell,) in rows] == ["'=x", *("'" + text for text in formulas), *others]


@pytest.mark.parametrize(
    "outputs",
    [
        {"a": np.zeros(2), "b": np.zeros(3)},
        {"a": [np.zeros(2)]},
        {"a": np.zeros((1, 2)), "a.0": np.zeros(1)},
        {"a": np.zeros((1, 16_385))},
    ],
)
def test_outputs_that_are_no_table_are_refused(outputs):
    with pytest.raises(NotAcceptable, match="ask for JSON"):
        written(outputs)
