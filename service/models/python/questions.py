"""Answers what a Python model asks of the server: calls to other models, and whether one is ready."""

import asyncio
import time
from collections.abc import Callable
from contextvars import Context
from typing import NamedTuple

import numpy as np

from service.core import logs
from service.core.errors import CallerGone, Invalid, ServiceError, quote
from service.core.names import LIVE, Ref, check_model_name
from service.core.request_context import RequestContext, current_request
from service.models.calls import ModelCalls, triton_ref
from service.models.python.connection import MALFORMED
from service.models.python.failures import as_triton_error
from service.models.python.process import Process
from service.models.python.tensors import Received, packed
from service.sandbox.python.channel import MOST_CALLS
from service.sandbox.python.errors import TritonError
from service.sandbox.python.wire import Block, Item, type_name

START_FLAG, END_FLAG = 1, 2


class Origin(NamedTuple):
    """On whose behalf a model calls another."""

    context: Context
    deadline: float
    is_gone: Callable[[], bool]


class Questions:
    """Those of one process."""

    def __init__(self, calls: ModelCalls, most_bytes: float, seconds: float) -> None:
        self._calls, self._most_bytes, self._seconds = calls, most_bytes, seconds
        self._tasks: set[asyncio.Task[None]] = set()
        # That of the running batch. `initialize`, `finalize` and a model's own threads may also ask without one.
        self.origin: Callable[[], Origin] | None = None

    def ask(self, process: Process, kind: str, block: Block) -> None:
        # A task may still be here just after its reply has been sent.
        if kind not in ("call", "is_ready") or len(self._tasks) >= 2 * MOST_CALLS:
            raise ValueError("not a question")
        if self.origin is None:
            origin = Origin(Context(), time.perf_counter() + self._seconds, process.ended.done)
        else:
            origin = self.origin()
        answering = self._answer(process, kind, block, int(block.fields[0]["call"]), origin)
        self._tasks.add(task := asyncio.create_task(answering, context=origin.context.copy()))
        task.add_done_callback(self._tasks.discard)

    async def _answer(self, process: Process, kind: str, block: Block, call: int, origin: Origin) -> None:
        try:
            reply = await (self._infer(block, origin) if kind == "call" else self._is_ready(block))
        except ServiceError as error:
            reply = Item(as_triton_error(error), {})
        except CallerGone:
            reply = Item({"error": "nobody waits for the answer", "code": TritonError.CANCELLED}, {})
        except Exception as error:
            if not isinstance(error, MALFORMED):
                logs.error("a Python model's request failed unexpectedly", error)
            reply = Item({"error": f"the request failed ({type(error).__name__})", "code": TritonError.INTERNAL}, {})
        process.connection.send("reply", [await packed(Item({**reply.fields, "call": call}, reply.tensors))])

    async def _infer(self, block: Block, origin: Origin) -> Item:
        fields, flags = block.fields[0], int(block.fields[0]["flags"])
        sequence = fields["sequence"] if isinstance(fields["sequence"], int) else str(fields["sequence"])
        context = RequestContext(
            id=str(fields["id"]),
            priority=current_request.get().priority,
            timeout_microseconds=max(0, int(fields["timeout"])),
            sequence_id=sequence,
            sequence_start=bool(flags & START_FLAG),
            sequence_end=bool(flags & END_FLAG),
            parameters=dict(fields["parameters"]),
        )
        current_request.set(context)
        inputs, outputs = await Received(block, self._most_bytes).arrays(), list(map(str, fields["outputs"]))
        reply = await self._calls.infer(_ref(block), inputs, outputs, origin.deadline, origin.is_gone)
        for name, array in reply.outputs.items():
            if not isinstance(array, np.ndarray) or type_name(array.dtype) is None:
                raise Invalid("unsupported_dtype", f"numpy has no type for the output {quote(name)}; do not ask for it")
        return Item({}, reply.outputs)

    async def _is_ready(self, block: Block) -> Item:
        name, selector = _ref(block)
        return Item({"is_ready": await self._calls.is_ready(name, "" if selector == LIVE else str(selector))}, {})


def _ref(block: Block) -> Ref:
    # A model may take the name from its caller.
    check_model_name(name := str(block.fields[0]["model"]))
    return triton_ref(name, int(block.fields[0]["version"]))
