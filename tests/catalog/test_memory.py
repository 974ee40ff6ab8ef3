"""The memory budget. `make bench-store` is the long form."""

import sys

import pytest

from tests.catalog.uploading import added
from tests.store.filling import copy_model
from tests.support.footprint import descriptors, resident_mb, threads, weighing
from tests.support.load import concurrently
from tests.support.models import adding, onnx_text
from tests.support.server import wait_until

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
# A small file, which constant folding turns into 64 MiB of weights.
SWELLING = onnx_text("""g (float[N] x) => (float[N] y) <int64[1] n = {16777216}> {
    w = ConstantOfShape <value = float[1] {1}> (n) i = Cast <to = 7> (x) y = Gather (w, i) }""")


def loaded(server, names):
    return "".join(name for name in names if server.http.get(f"/models/{name}").json()["loaded"])


def test_models_load_up_to_the_budget_and_the_least_recently_used_make_room(in_folder):
    server = in_folder.start(memory_budget_mb=10, device="cpu")
    server.publish("a", weighing(4))
    server.stop()
    copy_model(in_folder.open(), "a", "bcd")

    server = in_folder.start(memory_budget_mb=10, device="cpu")
    assert len(loaded(server, "abcd")) == len(server.events("version loaded")) == 2
    assert server.http.get("/readyz").status_code == 200
    assert added(server, "a") == added(server, "b") == (1, 1)
    for name, after in zip("acdcb", ("ab", "ac", "cd", "cd", "bc"), strict=True):
        assert added(server, name) == (1, 1)
        assert loaded(server, "abcd") == after
    # Unloading drops no request, however they contend.
    assert set(concurrently(lambda name: added(server, name), "abcd" * 25)) == {(1, 1)}
    assert len(loaded(server, "abcd")) <= 2


@on_linux
@pytest.mark.fresh_interpreter
def test_a_model_counts_as_what_it_takes_and_one_over_the_budget_is_served_alone(start_server):
    server = start_server(memory_budget_mb=40, device="cpu")
    server.publish("a", adding(1))
    server.publish("b", SWELLING)
    assert loaded(server, "ab") == "b"
    assert added(server, "b") == (1, 1)
    assert server.events("a version is larger than the memory budget")


@on_linux
@pytest.mark.fresh_interpreter
def test_many_small_models_share_a_bounded_number_of_threads_and_no_descriptors(in_folder):
    server = in_folder.start(device="cpu")
    server.publish("m", adding(1))
    before = threads(server), descriptors(server)
    server.stop()
    names = [f"m{index}" for index in range(400)]
    copy_model(in_folder.open(), "m", names)

    server = in_folder.start(device="cpu")
    assert len(server.events("version loaded")) == 401
    assert {added(server, name) for name in names[::10]} == {(1, 1)}
    assert threads(server) < before[0] + 350
    assert descriptors(server) < before[1] + 20


@on_linux
@pytest.mark.fresh_interpreter
def test_deleted_models_return_their_memory(in_folder):
    server = in_folder.start(device="cpu")
    server.publish("m", weighing(64), batching="off")
    server.stop()
    names = [f"m{index}" for index in range(4)]

    # `m` is loaded at start, and keeps the files in the store.
    server = in_folder.start(device="cpu")
    with_one = resident_mb(server)
    for name in names:
        copy_model(in_folder.open(), "m", [name])
        assert added(server, name) == (1, 1)
        assert resident_mb(server) > with_one + 40
        server.http.delete(f"/models/{name}?all=true")
    server.http.delete("/models/m?all=true")
    wait_until(lambda: resident_mb(server) < with_one - 48, "the memory to be returned")
