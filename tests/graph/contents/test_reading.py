import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from service.core.errors import NotFound
from service.graph.contents import reading
from service.schemas.jobs.job import Caps, Context, Source
from service.schemas.jobs.weight import ReadWeight
from service.schemas.weights import WeightQuery
from tests.support.models import parse

FLOATS = ["float32", "float64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"]
INTEGERS = ["int64", "uint64", "int32", "int8", "uint8", "int4", "uint4", "int2"]


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_CHUNK_ELEMENTS", 100)

    def read(model, name="w", is_external=False, **query):
        file, data = tmp_path / "m.onnx", tmp_path / "w.bin"
        onnx.save(model, file, save_as_external_data=is_external, location=data.name, size_threshold=0)
        source = Source(model=file, weights={data.name: data} if is_external else {})
        job = ReadWeight(source, WeightQuery(name=name, **query))
        return reading.read_weight(job, Context(tmp_path, Caps(0, 0, 0, 0)))

    return read


def holding(array):
    model = parse("g (float x) => (float y) { y = Neg (x) }")
    # The first one gives the second an offset in an external file.
    model.graph.initializer.extend([numpy_helper.from_array(np.ones(3), "a"), numpy_helper.from_array(array, "w")])
    return model


@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_agree_with_numpy(read, dtype, is_external):
    array = np.random.default_rng(0).normal(size=(7, 51)).astype(dtype)
    weight = read(holding(array), is_external=is_external, offset=201, limit=1000)
    found, exact = weight.statistics, array.astype(np.float64)
    assert (weight.dtype, weight.shape, weight.elements) == (dtype, [7, 51], 357)
    assert np.array_equal(np.array(weight.values).astype(dtype), array.ravel()[201:])
    assert np.array([found.min, found.max]).astype(dtype).tolist() == [exact.min(), exact.max()]
    assert (found.mean, found.std, found.zeros) == pytest.approx((exact.mean(), exact.std(), (exact == 0).sum()))
    assert found.histogram.edges == pytest.approx(np.histogram_bin_edges(exact, 40))
    assert found.histogram.counts == np.histogram(exact, found.histogram.edges)[0].tolist()


@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_are_exact(read, dtype, is_external):
    limits = ml_dtypes.iinfo(np.dtype(dtype))
    low, high = int(limits.min), int(limits.max)
    numbers = [low + (high - low) * step // 332 for step in range(333)]
    weight = read(holding(np.array(numbers, dtype)), is_external=is_external, offset=3, limit=1000)
    assert (weight.values, weight.statistics.min, weight.statistics.max) == (numbers[3:], low, high)
    edges, counts = weight.statistics.histogram.edges, weight.statistics.histogram.counts
    assert counts == [sum(edges[at] <= number < edges[at + 1] for number in numbers) for at in range(len(edges) - 1)]
    assert sum(counts) == 333


@pytest.mark.parametrize(
    ("array", "values", "expected", "counts"),
    [
        (
            [np.nan, 2, np.inf, -np.inf],
            ["NaN", 2, "Infinity", "-Infinity"],
            {"nans": 1, "infinities": 2, "max": 2},
            [1],
        ),
        ([np.nan], ["NaN"], {"nans": 1, "min": None, "mean": None}, None),
        (np.zeros((0, 3)), [], {"zeros": 0, "min": None}, None),
        (np.float32(0.1), [0.1], {"min": 0.1, "std": 0}, [1]),
        ([True, False, True], [True, False, True], {"zeros": 1, "max": 1}, [1, 2]),
        ([-1.7e308, 1.7e308], [-1.7e308, 1.7e308], {"mean": 0, "std": 1.7e308}, [1, *[0] * 38, 1]),
        ([1, 1 + 2**-52], [1, 1 + 2**-52], {"max": 1 + 2**-52}, [2]),
    ],
)
def test_unusual_values(read, array, values, expected, counts):
    weight = read(holding(np.array(array)))
    assert weight.values == values
    assert weight.statistics.model_dump(include=set(expected)) == expected
    assert (weight.statistics.histogram and weight.statistics.histogram.counts) == counts


def test_strings_and_later_pages_have_no_statistics(read):
    weight = read(holding(np.array(["é", "", "x" * 2000], object)))
    assert (weight.values, weight.statistics) == (["é", "", "x" * 1000], None)
    assert read(holding(np.ones(3)), statistics=False).statistics is None


def test_a_sparse_weight_reads_as_dense(read):
    model = parse("g (float[2, 2] x) => (float[2, 2] y) { y = Add (x, w) }")
    values, indices = numpy_helper.from_array(np.float32([5]), "w"), numpy_helper.from_array(np.int64([2]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 2]))
    assert read(model).values == [0, 0, 5, 0]


def test_constants_attributes_and_the_weights_of_bodies(read):
    model = parse("""g (bool c) => (float[1] y) {
        [list] ints = Constant <value_ints = [4, 5]> ()
        words = Constant <value_strings = ["a", "b"]> ()
        word = Constant <value_string = "c"> ()
        ["a/b"] y = If (c) <
            then_branch = t () => (float[1] a) <float[1] w = {1}> { a = Neg (w) },
            else_branch = e () => (float[1] b) { w = Constant <value = float[1] {2}> ()  b = Neg (w) }> }""")
    assert read(model, "ints").values == read(model, "list", attribute="value_ints").values == [4, 5]
    assert [read(model, name).values for name in ("words", "word")] == [["a", "b"], ["c"]]
    assert [read(model, graph=f"a/b/{branch}_branch").values for branch in ("then", "else")] == [[1], [2]]
    for query, message in (
        ({}, "give one of those as `graph`"),
        ({"name": "c"}, "no weight or constant"),
        ({"name": "intz"}, "did you mean"),
        ({"graph": "a/b"}, "there is no body"),
        ({"name": "a/b", "attribute": "then_branch"}, "holds no tensor"),
        ({"name": "list", "attribute": "value"}, "has no attribute"),
    ):
        with pytest.raises(NotFound, match=message):
            read(model, **query)
