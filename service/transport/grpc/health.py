"""gRPC's standard health service. It reports the same state as /readyz, and needs no key."""

import asyncio
from collections.abc import Callable

from service.codecs.oip.schema import HEALTH_PACKAGE, INFERENCE_SERVICE, message
from service.core.errors import NotFound, quote
from service.transport.grpc.rpc import PUBLIC_MESSAGE, Method, Rpc, parsed

_Request, _Response = (message(f"HealthCheck{side}", HEALTH_PACKAGE) for side in ("Request", "Response"))
_POLL_SECONDS = 0.25


def health_methods(why_not_ready: Callable[[], str | None], closing: asyncio.Event) -> dict[str, Method]:
    def status_of(service: str) -> str:
        if service not in ("", INFERENCE_SERVICE):
            return "SERVICE_UNKNOWN"
        return "NOT_SERVING" if closing.is_set() or why_not_ready() else "SERVING"

    async def check(rpc: Rpc) -> bytes:
        service = parsed(_Request, await rpc.only_message(PUBLIC_MESSAGE)).service
        if (status := status_of(service)) == "SERVICE_UNKNOWN":
            raise NotFound(
                "service_not_found", f"there is no service {quote(service)}; name none, or {INFERENCE_SERVICE}"
            )
        response: bytes = _Response(status=status).SerializeToString()
        return response

    async def watch(rpc: Rpc) -> None:
        service, told = parsed(_Request, await rpc.only_message(PUBLIC_MESSAGE)).service, None
        while True:
            if (status := status_of(service)) != told:
                await rpc.write(_Response(status=status).SerializeToString())
                told = status
            elif closing.is_set():
                return
            await asyncio.sleep(_POLL_SECONDS)

    return {f"/{HEALTH_PACKAGE}.Health/Check": check, f"/{HEALTH_PACKAGE}.Health/Watch": watch}
