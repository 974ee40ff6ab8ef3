"""Asks both servers the same, and puts their replies in a form that can be compared."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tritonclient.utils import InferenceServerException

from tests.clients.beside_triton import differences
from tests.clients.triton.calling import Client, plain


class Refusal(NamedTuple):
    status: str
    message: str


def outcome(client, model, arrays, outputs=(), class_count=0, binary=True, **options):
    """The reply, with each output's values, or a Refusal."""
    as_text = {} if binary else {"binary_data": False}
    asked = [client.module.InferRequestedOutput(name, class_count=class_count, **as_text) for name in outputs]
    try:
        result = client.infer(model, client.inputs(arrays, **as_text), outputs=asked or None, **options)
    except InferenceServerException as error:
        return Refusal(error.status().removeprefix("StatusCode."), error.message())
    reply = plain(result.get_response())
    reply.pop("raw_output_contents", None)
    for output in reply["outputs"]:
        output["data"] = result.as_numpy(output["name"]).tolist()
    return differences.comparable_reply(reply)


class Pair:
    def __init__(self, kind, triton, ortserve):
        self.kind, self._servers = kind, (triton, ortserve)

    def each(self, function):
        """What the function makes of a client of Triton, and of one of ortserve."""
        return [self._call(server, function) for server in self._servers]

    def _call(self, server, function):
        with Client(self.kind, server) as client:
            return function(client)

    def answer(self, model, arrays, **options):
        """Checks that both answer, and alike, and gives the values."""
        theirs, ours = self.each(lambda client: outcome(client, model, arrays, **options))
        assert not isinstance(theirs, Refusal), theirs
        assert ours == theirs
        return values(ours)

    def refusal(self, model, arrays, **options):
        """Checks that both refuse, with the same status or a listed one, and gives the messages."""
        theirs, ours = self.each(lambda client: outcome(client, model, arrays, **options))
        assert isinstance(theirs, Refusal), theirs
        assert isinstance(ours, Refusal), ours
        assert ours.status in (theirs.status, *differences.STATUSES.get(theirs.status, ())), (theirs, ours)
        return theirs.message, ours.message

    def answers_at_once(self, model, requests):
        """As `answer`, with a caller for each request."""

        def ask(server):
            def call(arrays):
                return self._call(server, lambda client: outcome(client, model, arrays))

            with ThreadPoolExecutor(len(requests)) as callers:
                return list(callers.map(call, requests))

        theirs, ours = map(ask, self._servers)
        assert ours == theirs
        return [values(reply) for reply in ours]


def values(reply):
    return {output["name"]: output["data"] for output in reply["outputs"]}
