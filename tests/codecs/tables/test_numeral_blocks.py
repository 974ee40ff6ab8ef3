"""A file that is read in blocks may show its decimal mark only after ambiguous numbers have been answered."""

import pyarrow as pa
import pytest

from service.codecs.tables.numerals import Numerals
from service.core.errors import Invalid


def read(numerals, *cells):
    numerals.observe([column := pa.array(cells)])
    return numerals.parse("float64", column).to_pylist()


@pytest.mark.parametrize(("usual", "other"), [".,", ",."])
def test_a_later_block_that_contradicts_the_assumed_mark_is_refused(usual, other):
    numerals = Numerals(usual)
    assert read(numerals, f"1{usual}234") == [1.234]
    assert read(numerals, f"2{usual}5") == [2.5]
    with pytest.raises(Invalid, match="ambiguous"):
        read(numerals, f"2{other}5")


def test_a_later_block_may_have_the_other_mark_if_nothing_was_assumed():
    numerals = Numerals(",")
    assert read(numerals, "7") == [7]
    assert read(numerals, "2.5") == [2.5]
