import pytest

from tests.support.models import onnx_text

CHAIN = """g (float[N,2] x, float[N,2] b) => (float[N,2] y) <float[2] w = {2, 3}> {
    scaled = Mul (x, w)
    squared = Mul (scaled, scaled)
    y = Add (squared, b)
}"""


@pytest.fixture(scope="module")
def compared(server):
    server.publish("chain", onnx_text(CHAIN))

    def comparison(*edits):
        reply = server.edit("chain", *edits, dry_run=True)
        assert reply.status_code == 200, reply.text
        return reply.json()["comparison"]

    return comparison


def test_a_cut_is_compared_with_the_parents_inner_values(compared):
    found = compared(
        {"op": "rename", "names": {"squared": "part"}},
        {"op": "extract", "inputs": ["scaled"], "outputs": ["part"]},
        {"op": "rename", "names": {"scaled": "start"}},
    )
    assert (found["ok"], list(found["outputs"]), found["outputs"]["part"]["elements"]) == (True, ["part"], 16)
    assert (found["inputs"], found["rows"]) == ("generated", 8)
    found = compared(
        {"op": "set_outputs", "outputs": ["scaled", "x"]}, {"op": "set_initializer", "name": "w", "value": [2, 4]}
    )
    assert {name: each["mismatches"] for name, each in found["outputs"].items()} == {"scaled": 8, "x": 0}


def test_a_size_that_an_edit_frees_is_tried(server):
    baked = "g (float[1,4] x) => (float[1,2,2] y) <int64[3] to = {1, 2, 2}> { y = Reshape (x, to) }"
    server.publish("baked", onnx_text(baked))
    reply = server.edited("baked", {"op": "set_input_shapes", "shapes": [["N", 4]]})
    (freed,) = reply["comparison"]["freed_sizes"]
    assert (freed["input"], freed["axis"], freed["shape"]) == ("x", 0, [2, 4])
    assert "Reshape" in freed["error"]
    assert any("dynamic_batch" in warning for warning in reply["warnings"])
    assert "Reshape" in server.predict("baked:2", {"x": [[0] * 4] * 2}).json()["error"]
    reply = server.edit("baked:1", {"op": "dynamic_batch"}, dry_run=True).json()
    assert ([each["error"] for each in reply["comparison"]["freed_sizes"]], reply["warnings"]) == ([None], [])
