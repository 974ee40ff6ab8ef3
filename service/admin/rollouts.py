"""The routes of a model's rollout."""

from typing import Annotated

from fastapi import APIRouter, Header, Request, Response

from service.admin import schemas
from service.admin.models import json_body, permissions
from service.catalog.rollouts.rollouts import Rollouts
from service.http.access import Access
from service.schemas.rollouts import RolloutRequest, RolloutStatus

_IfMatch = Annotated[str | None, Header(description="The model's ETag, or the version that is live.")]
_EXAMPLE = '{"version": 3, "steps": [0, 0.1, 0.5, 1]}'


def rollout_routes(rollouts: Rollouts, access: Access) -> APIRouter:
    router = APIRouter(prefix="/models", tags=["rollouts"], responses=schemas.ERRORS)
    reading, changing = permissions(access)

    @router.post("/{name}/rollout", status_code=202, dependencies=changing, openapi_extra=schemas.ROLLOUT)
    async def start_rollout(
        name: schemas.Name, request: Request, response: Response, if_match: _IfMatch = None
    ) -> RolloutStatus:
        """Takes a version from shadow through canary to `live`, or back. It answers once the first step has begun."""
        status = await rollouts.start(name, await json_body(request, RolloutRequest, "rollout", _EXAMPLE), if_match)
        response.headers["Location"] = f"{request.scope['root_path']}/models/{name}/rollout"
        return status

    @router.get("/{name}/rollout", dependencies=reading)
    async def rollout_status(name: schemas.Name) -> RolloutStatus:
        """The latest rollout, also after its end."""
        return await rollouts.status(name)

    @router.delete("/{name}/rollout", dependencies=changing)
    async def cancel_rollout(name: schemas.Name) -> RolloutStatus:
        """Gives all of `live` back to the version that had it."""
        return await rollouts.cancel(name)

    return router
