"""Which unary calls are submitted together."""

import asyncio
from types import SimpleNamespace

from service.transport.grpc import gathering


def batches_of(calls):
    """One call begins in each iteration of the event loop. Its message takes some iterations, or never comes."""
    batches = []

    async def serve(gatherer, name, iterations):
        async def only_message():
            if iterations is None:
                await asyncio.Event().wait()
            for _ in range(iterations):
                await asyncio.sleep(0)
            return name

        gatherer.add(SimpleNamespace(name=await gatherer.read(SimpleNamespace(only_message=only_message)), batch_key=1))

    def submit(predictions, at_once):
        if predictions:
            batches.append("".join(prediction.name for prediction in predictions))

    async def main():
        gatherer, tasks = gathering.Gathering(SimpleNamespace(submit=submit)), []
        for call in calls.items():
            tasks.append(asyncio.create_task(serve(gatherer, *call)))
            await asyncio.sleep(0)
        async with asyncio.timeout(30):
            while sum(map(len, batches)) < sum(iterations is not None for iterations in calls.values()):
                await asyncio.sleep(0)

    asyncio.run(main())
    return batches


def test_calls_wait_for_those_behind_them_and_for_no_timer(monkeypatch):
    monkeypatch.setattr(gathering, "_LONGEST_WAIT_SECONDS", 600)
    assert batches_of({"a": 1}) == ["a"]
    assert batches_of({"a": 1, "b": 1, "c": 50}) == ["abc"]
    assert batches_of({"a": None, "b": 1}) == ["b"]


def test_a_call_whose_message_never_comes_holds_nobody_for_long():
    assert batches_of({"a": 1, "b": None}) == ["a"]
