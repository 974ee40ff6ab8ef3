"""Errors in OpenAI's form."""

import orjson

from service.http.errors import Reply

_TYPES = {401: "authentication_error", 403: "permission_error"}


def openai_error(reply: Reply) -> Reply:
    """Restates one of the server's own error replies."""
    own = orjson.loads(reply.body)
    # OpenAI answers every invalid request with 400. `truncate` is this server's own field, and keeps its status.
    status = 400 if reply.status == 422 and own["code"] != "text_too_long" else reply.status
    kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    error = {"message": own["error"], "type": kind, "param": None, "code": own["code"]}
    return Reply(status, reply.headers, orjson.dumps({"error": error}))
