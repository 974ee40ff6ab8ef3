"""Answers a repeat of a request that has an Idempotency-Key, in place of making its change again.

The first reply is stored and sent again. If it never was, as when its server was killed, the receipt in the model's
record stops the second change, and the reply is made from that.
"""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from fastapi import APIRouter, Response
from fastapi.routing import APIRoute
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from service.admin.keyed_request import HEADER, KEY_PATTERN, KeyedRequest, keys_of
from service.catalog import changes, receipts
from service.catalog.catalog import Catalog
from service.catalog.descriptions import Change, summary_fields
from service.catalog.repeats import Repeats
from service.catalog.repository import Repository
from service.catalog.rollouts.rollouts import Rollouts
from service.core import logs
from service.core.errors import CallerGone, NotFound, ServiceError
from service.core.names import LIVE, parse_ref
from service.http.access import Access
from service.http.errors import failure_reply
from service.http.requester import Requester
from service.store.records import ModelRecord, Receipt
from service.store.replies import MOST_REPLY_BYTES, StoredReply
from service.store.store import Store

_ROLLOUT_STATUSES = {"start_rollout": 202, "cancel_rollout": 200}
_CHANGING_ROUTES = frozenset(
    {"upload", "edit", "change_settings", "set_alias", "delete_alias", "delete", "load_model", "unload_model"}
).union(_ROLLOUT_STATUSES)
_STORED_HEADERS = ("content-type", "etag", "location")
_REPLAYED = {"Idempotent-Replayed": "true"}
_PARAMETER = {
    "name": HEADER,
    "in": "header",
    "description": "For 24 hours, a repeat of the request with this key changes nothing, and gets the first reply.",
    "schema": {"type": "string", "pattern": KEY_PATTERN},
}


@dataclass(eq=False)
class Idempotency:
    _store: Store
    _repeats: Repeats
    _catalog: Catalog
    _repository: Repository
    _rollouts: Rollouts
    _access: Access
    _max_upload_bytes: int
    _routes: list[APIRoute] = field(default_factory=list)

    def cover(self, routers: Sequence[APIRouter]) -> None:
        """Enables Idempotency-Key on the routes that change models, and adds the header to their schema."""
        for route in (route for router in routers for route in router.routes):
            if isinstance(route, APIRoute) and route.name in _CHANGING_ROUTES:
                extra = route.openapi_extra or {}
                route.openapi_extra = extra | {"parameters": [*extra.get("parameters", ()), _PARAMETER]}
                self._routes.append(route)

    def middleware(self, app: ASGIApp) -> ASGIApp:
        async def answer(scope: Scope, receive: Receive, send: Send) -> None:
            for route in self._routes if keys_of(scope) else ():
                match, found = route.matches(scope)
                if match is Match.FULL:
                    ref = found["path_params"].get("name") or found["path_params"]["ref"]
                    return await (await self._reply(app, route.name, ref, scope, receive))(scope, receive, send)
            return await app(scope, receive, send)

        return answer

    async def _reply(self, app: ASGIApp, route: str, ref: str, scope: Scope, receive: Receive) -> Response:
        try:
            self._access.require_admin(Requester.of(scope))
            request = KeyedRequest(scope, receive)
            token = receipts.current_request.set(request)
            try:
                return await self._answer(app, route, ref, scope, request)
            finally:
                receipts.current_request.reset(token)
        except CallerGone:
            return Response(status_code=400)
        except ServiceError as error:
            request_id = dict(scope["headers"]).get(b"x-request-id")
            reply = failure_reply(error, request_id, method=scope["method"], path=scope["path"][:300])
            return Response(reply.body, reply.status, {name.decode(): text.decode() for name, text in reply.headers})

    async def _answer(self, app: ASGIApp, route: str, ref: str, scope: Scope, request: KeyedRequest) -> Response:
        if (stored := await self._store.read_reply(request.key)) is not None:
            await self._require_same(request, stored.request)
            if stored.body is not None:
                return Response(stored.body, stored.status, stored.headers | _REPLAYED)
            # It was too large to keep, and must be made again.
            request.is_repeat = True
        response = await _captured(app, scope, request.receive)
        if response.status_code == 403:
            return response
        if response.status_code >= 400:
            # An edit finds its own receipt, since its body names the model that it changes.
            return (route != "edit" and await self._from_receipt(route, ref, scope, request)) or response
        # The 200 of an edit is a dry run, which uses up no key.
        if stored is None and (route, response.status_code) != ("edit", 200):
            await self._keep(request, response)
        return response

    async def _require_same(self, request: KeyedRequest, earlier_digest: str) -> None:
        await request.read_rest(self._max_upload_bytes, "max_upload_mb")
        receipts.require_current(earlier_digest)

    async def _keep(self, request: KeyedRequest, response: Response) -> None:
        reply = StoredReply(
            request=request.digest,
            time=int(time.time()),
            status=response.status_code,
            headers={name: response.headers[name] for name in _STORED_HEADERS if name in response.headers},
            body=bytes(response.body).decode() if len(response.body) <= MOST_REPLY_BYTES else None,
        )
        try:
            await self._store.write_reply(request.key, reply)
        except ServiceError as error:
            # The change has been made, and a repeat will be answered from its receipt.
            logs.warning("the reply to a request with an Idempotency-Key was not stored", reason=error.message)

    async def _from_receipt(self, route: str, ref: str, scope: Scope, request: KeyedRequest) -> Response | None:
        """Rebuilds the reply from the receipt, if any. A route may fail only because the first request succeeded."""
        found = None
        with contextlib.suppress(NotFound):
            found = await self._repeats.find(parse_ref(ref).name)
        if found is None:
            return None
        await self._require_same(request, found[1].request)
        try:
            response = await self._rebuilt(route, *found, scope["root_path"])
        except NotFound:
            raise receipts.already_applied() from None
        response.headers.update(_REPLAYED)
        return response

    async def _rebuilt(self, route: str, record: ModelRecord, receipt: Receipt, root: str) -> Response:
        name, headers = record.name, {"ETag": changes.etag(record)}
        if route in ("load_model", "unload_model"):
            if route == "load_model":
                await self._repository.require_ready(name, "")
            return _json("{}")
        if route in _ROLLOUT_STATUSES:
            return _json((await self._rollouts.status(name)).model_dump_json(), _ROLLOUT_STATUSES[route])
        if route == "upload":
            description = await self._catalog.describe(ref := f"{name}:{receipt.version}")
            headers["Location"] = f"{root}/models/{ref}"
            return _json(description.model_dump_json(), 201 if receipt.is_new else 200, headers)
        if route == "change_settings":
            description = await self._catalog.describe(f"{name}:{receipt.version if receipt.is_new else LIVE}")
            return _json(description.model_dump_json(), headers=headers)
        change = Change(**summary_fields(record), etag=headers["ETag"])
        return _json(change.model_dump_json(), headers=headers)


def _json(text: str, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(text, status, headers, media_type="application/json")


async def _captured(app: ASGIApp, scope: Scope, receive: Receive) -> Response:
    messages: list[Message] = []

    async def send(message: Message) -> None:
        messages.append(message)

    await app(scope, receive, send)
    start, *rest = messages
    headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in start["headers"]}
    return Response(b"".join(message.get("body", b"") for message in rest), start["status"], headers)
