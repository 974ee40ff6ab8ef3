import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from service.catalog.kept_npz import to_npz
from service.core.errors import Conflict
from service.core.tensors import Signature, Spec
from service.schemas.analysis import Analysis, Padding

ROWS = Spec("x", "int64", ("N", "L"))


def saved(requests, *inputs, form="rows", most_bytes=2**20, **facts):
    """The arrays and the file, for requests that are given oldest first."""
    analysis = Analysis.model_construct(signature=Signature(inputs, ()), **{"mergeable": True} | facts)
    feeds = [{name: np.array(value) for name, value in each.items()} for each in reversed(requests)]
    npz = to_npz(feeds, analysis, {}, form, most_bytes)
    return {name: array.tolist() for name, array in np.load(io.BytesIO(npz.content)).items()}, npz


def test_without_a_proof_of_padding_the_commonest_length_is_stacked_and_turns_hold_all():
    requests = [{"x": [[1, 2]]}, {"x": [[3, 4], [5, 6]]}, {"x": [[7]]}]
    arrays, npz = saved(requests, ROWS)
    assert arrays == {"x": [[1, 2], [3, 4], [5, 6]]}
    assert npz.warnings[0].startswith("1 of 3 requests are left out")
    assert list(saved(requests, ROWS, form="turns")[0].values()) == [each["x"] for each in requests]


def test_only_requests_that_the_proof_covers_are_padded():
    requests = [{"x": [[1, 2]], "m": [[1, 1]]}, {"x": [[3]], "m": [[1]]}, {"x": [[4]], "m": [[0]]}]
    padding = Padding(inputs={"x": 1, "m": 1}, mask="m")
    arrays, _ = saved(requests, ROWS, Spec("m", "int64", ("N", "L")), padding=padding)
    assert arrays == {"x": [[1, 2], [3, 0]], "m": [[1, 1], [1, 0]]}


def test_an_input_without_rows_must_be_equal_in_stacked_requests():
    requests = [{"x": [[1]], "k": 5}, {"x": [[2]], "k": 5}, {"x": [[3]], "k": 6}]
    assert saved(requests, ROWS, Spec("k", "int64", ()))[0] == {"x": [[1], [2]], "k": 5}


@pytest.mark.parametrize("shape", [(2, 2), ("N", "N")])
def test_a_model_without_rows_gets_the_newest_request(shape):
    arrays, npz = saved([{"x": [[1, 2], [3, 4]]}, {"x": [[5, 6], [7, 8]]}], Spec("x", "int64", shape), mergeable=False)
    assert (arrays, npz.requests) == ({"x": [[5, 6], [7, 8]]}, 1)


def test_rows_that_may_affect_each_other_are_stacked_with_a_warning():
    arrays, npz = saved([{"x": [[1]]}, {"x": [[2]]}], ROWS, mergeable=False)
    assert (arrays, "affect each other" in npz.warnings[0]) == ({"x": [[1], [2]]}, True)


def test_another_signature_gets_the_inputs_that_it_has_and_the_requests_that_fit():
    requests = [{"x": [[1.0]], "gone": [1]}, {"x": [[2.5]], "gone": [1]}]
    arrays, npz = saved(requests, ROWS)
    assert (arrays, "2.5" in str(npz.warnings)) == ({"x": [[1]]}, False)
    with pytest.raises(Conflict, match=r"do not fit this version's inputs \(missing_input\)"):
        saved(requests, ROWS, Spec("new", "int64", ("N",)))


@given(st.lists(st.integers(1, 600), min_size=1, max_size=12), st.sampled_from(["rows", "turns"]))
def test_the_file_stays_within_its_limit_although_strings_are_padded(lengths, form):
    requests = [{"x": ["a" * length]} for length in lengths]
    arrays, npz = saved(requests, Spec("x", "string", ("N",)), form=form, most_bytes=4000)
    assert len(npz.content) <= 4000
    assert list(arrays.values())[-1][-1] == "a" * lengths[-1]
