import pytest

from service.runtime.graph_size import has_more_nodes
from tests.support.networks import old_digits_network

MODEL = old_digits_network()
CONTENT = MODEL.SerializeToString()


def test_the_count_is_onnxs_own(tmp_path):
    (tmp_path / "m").write_bytes(CONTENT)
    count = len(MODEL.graph.node)
    for model in (CONTENT, tmp_path / "m"):
        assert [has_more_nodes(model, limit) for limit in (0, count - 1, count)] == [True, True, False]


@pytest.mark.parametrize("content", [b"", CONTENT[:40], b"\xff" * 100, bytes(100), b"text, and no model"])
def test_a_damaged_file_is_small(content):
    assert not has_more_nodes(content, 5)
