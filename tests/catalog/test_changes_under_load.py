import threading
from concurrent.futures import ThreadPoolExecutor

from tests.catalog.uploading import added, put_alias
from tests.support.models import adding
from tests.support.server import wait_until

CLIENTS = 6
MOST_REQUESTS_EACH = 20_000
# Version 3 is version 2 with another setting.
AMOUNTS = {1: 10, 2: 20, 3: 20, 4: 40}


def test_changes_drop_no_request_and_each_reply_names_its_version(server):
    server.publish("busy", adding(10))
    answers, done = [], threading.Event()

    def client():
        for _ in range(MOST_REQUESTS_EACH):
            if done.is_set():
                return
            answers.append(added(server, "busy"))

    def then_served(reply, *versions):
        assert reply.is_success, reply.text
        # Each client may still hold one answer from before the change.
        start = len(answers)
        assert added(server, "busy")[0] in versions
        wait_until(
            lambda: any(each.done() for each in clients) or set(versions) <= {n for n, _ in answers[start + CLIENTS :]},
            f"answers from {versions}",
        )

    def patch(**settings):
        return server.http.patch("/models/busy", json=settings)

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(client) for _ in range(CLIENTS)]
        try:
            then_served(server.upload("busy", adding(20)), 2)
            for _ in range(3):
                then_served(put_alias(server, "busy", "live", 1), 1)
                then_served(put_alias(server, "busy", "live", {"1": 1, "2": 1}), 1, 2)
                then_served(patch(sessions=2, max_batch_rows=2), 1, 2)
                then_served(put_alias(server, "busy", "live", 2), 2)
                then_served(patch(sessions=None, max_batch_rows=None), 2)
            then_served(patch(batching="off"), 3)
            then_served(server.http.delete("/models/busy:2"), 3)
            then_served(server.upload("busy", adding(40), keep_versions=1), 4)
        finally:
            done.set()
    for each in clients:
        each.result()
    assert set(answers) == set(AMOUNTS.items())
