"""Concurrent clients."""

from concurrent.futures import ThreadPoolExecutor

CLIENTS = 32


def concurrently(send, items):
    with ThreadPoolExecutor(CLIENTS) as clients:
        return list(clients.map(send, items))


def runs_and_rows(server, model):
    return tuple(server.metric(f"ortserve_batch_rows_{part}", model=model) for part in ("count", "sum"))
