"""The route that reads a weight."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response

from service.admin import schemas
from service.catalog.weight_reader import WeightReader
from service.http.access import Access
from service.http.requester import Requester
from service.schemas.weights import Weight, WeightQuery


def weight_routes(reader: WeightReader, access: Access) -> APIRouter:
    router = APIRouter(prefix="/models", tags=["edit"], responses=schemas.ERRORS)

    # As a dependency, it is checked before the query is.
    async def require_admin(request: Request) -> None:
        access.require_admin(Requester.of(request.scope))

    @router.get("/{ref}/weight", dependencies=[Depends(require_admin)])
    async def weight(ref: schemas.Ref, query: Annotated[WeightQuery, Query()], response: Response) -> Weight:
        """The range, a histogram and a page of the values of a weight or a constant."""
        number, found = await reader.read(ref, query)
        response.headers["X-Model-Version"] = str(number)
        return found

    return router
