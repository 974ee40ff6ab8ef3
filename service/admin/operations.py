"""Health, readiness, devices, metrics and a caller's rights."""

import asyncio
from collections.abc import Awaitable, Callable

from fastapi import APIRouter, Request, Response

from service.admin import schemas
from service.core.errors import Forbidden, Unauthenticated
from service.http.access import Access
from service.http.requester import Requester
from service.runtime.devices import Device
from service.runtime.providers import gpu_provider_of
from service.runtime.session import Runtime
from service.telemetry.exposition import CONTENT_TYPE


def operation_routes(
    runtime: Runtime, scrape: Callable[[], Awaitable[bytes]], access: Access, why_not_ready: Callable[[], str | None]
) -> APIRouter:
    router = APIRouter(tags=["operations"], responses=schemas.ERRORS)

    # Some load balancers probe with HEAD.
    @router.head("/healthz", include_in_schema=False)
    @router.get("/healthz")
    async def health() -> schemas.Status:
        """The process lives."""
        return schemas.Status(status="ok")

    @router.head("/readyz", include_in_schema=False)
    @router.get("/readyz")
    async def readiness(request: Request) -> schemas.Status:
        """Start-up loading is over, the server is not draining, and no live version lacks its device."""
        if (reason := why_not_ready()) is not None:
            raise access.not_ready(dict(request.scope["headers"]), reason)
        return schemas.Status(status="ready")

    @router.get("/access")
    async def rights(request: Request) -> schemas.Rights:
        """What the caller may do. It needs no key, and tells only what trying each request would."""
        requester = Requester.of(request.scope)
        access.sites.require_origin(requester.headers, is_admin=False)
        return schemas.Rights(
            key=access.kind_of_key(requester.headers),
            predict=_refusal(lambda: access.require_predict(requester.headers)),
            inspect=_refusal(lambda: access.require_admin(requester)),
            change=_refusal(lambda: access.require_change(requester)),
        )

    @router.get("/devices")
    async def devices(request: Request) -> schemas.Devices:
        access.require_predict(dict(request.scope["headers"]))
        hardware = runtime.hardware
        return schemas.Devices(
            cpus=hardware.cpus,
            gpus=[await asyncio.to_thread(_gpu_status, gpu) for gpu in hardware.gpus],
            providers={found.provider: found.problem for found in hardware.providers},
            cuda_available=hardware.problem("cuda") is None,
            cuda_problem=hardware.problem("cuda"),
            onnxruntime=runtime.version,
        )

    @router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def prometheus_metrics(request: Request) -> Response:
        access.require_site(dict(request.scope["headers"]))
        return Response(await scrape(), media_type=CONTENT_TYPE)

    return router


def _refusal(require: Callable[[], None]) -> schemas.Error | None:
    try:
        require()
    except (Forbidden, Unauthenticated) as error:
        return schemas.Error(error=error.message, code=error.code)
    return None


def _gpu_status(gpu: Device) -> schemas.GpuStatus:
    usage = gpu_provider_of(gpu).usage(gpu)
    return schemas.GpuStatus(
        id=gpu.id,
        device=gpu.label,
        provider=gpu.provider,
        problem=gpu.problem,
        name=gpu.name,
        compute_capability=gpu.compute_capability,
        memory_mb=gpu.memory_mb,
        memory_used_mb=usage.memory_used_mb if usage else None,
        utilization=usage.utilization if usage else None,
    )
