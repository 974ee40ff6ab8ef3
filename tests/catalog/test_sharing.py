"""Several servers on one store."""

from concurrent.futures import ThreadPoolExecutor

from service.store.folder import Folder
from service.store.ledger import Ledger
from tests.catalog.uploading import added, put_alias
from tests.support.models import adding
from tests.support.server import refusal, wait_until

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def test_two_servers_see_each_others_changes(start_server):
    left, right = start_server(), start_server()
    left.publish("m", adding(1))
    # No waiting: a ref that is not known yet is looked up.
    assert added(right, "m") == (1, 1)

    with ThreadPoolExecutor(2) as pool:
        published = pool.map(lambda server, amount: server.publish("m", adding(amount)), (left, right), (20, 30))
        amounts = dict(zip((each["version"] for each in published), (20, 30), strict=True))
    for server in (left, right):
        assert {number: added(server, f"m:{number}")[1] for number in (2, 3)} == amounts

    put_alias(right, "m", "live", 1)
    wait_until(lambda: added(left, "m") == (1, 1), "the rollback")
    left.http.delete("/models/m?all=true")
    wait_until(lambda: right.predict("m", [0]).status_code == 404, "the delete")
    assert right.publish("m", adding(4))["versions"] == [4]
    assert added(left, "m") == (4, 4)


def test_a_model_stored_for_a_gpu_makes_a_host_without_one_unready_until_it_is_patched(start_server):
    running = start_server(environment=NO_GPU)
    running.publish("m", adding(1))
    # The record that a host with a GPU would write.
    store = Ledger(Folder(str(running.store)))
    assert store.commit(store.read("m").model_copy(update={"revision": 2, "settings": {"device": "gpu"}}))

    wait_until(lambda: running.http.get("/readyz").status_code == 503, "the running server to notice")
    assert added(running, "m") == (1, 1)

    started = start_server(environment=NO_GPU)
    assert started.http.get("/healthz").status_code == 200
    assert "m:1: `device` is gpu" in refusal(started.http.get("/readyz"), 503, "not_ready")
    refusal(reply := started.predict("m", [0]), 503, "device_unavailable")
    assert reply.headers["retry-after"]
    assert started.http.get("/models/m").json()["devices"] == []

    assert started.http.patch("/models/m", json={"device": "cpu"}).json()["devices"] == ["cpu"]
    assert started.http.get("/readyz").status_code == 200
    assert added(started, "m") == (1, 1)
    wait_until(lambda: running.http.get("/readyz").status_code == 200, "the running server to follow")
