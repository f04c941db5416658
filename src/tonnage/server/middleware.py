"""Pure ASGI middleware. Starlette's `BaseHTTPMiddleware` would hide disconnects from the routes."""

import hashlib
import hmac
import re
import uuid
from collections.abc import Sequence

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tonnage.server.errors import StatusError, error_response

_OPEN_PATHS = frozenset({"/health", "/ping", "/version", "/docs", "/openapi.json"})
_REQUEST_ID = re.compile(r"[!-~]{1,256}")


def wants_page(headers: Headers) -> bool:
    return "text/html" in headers.get("accept", "")


class RequireKey:
    """Guards every path but the few that neither run the model nor show its state, so a new route starts guarded."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or self._admits(scope):
            await self._app(scope, receive, send)
        else:
            refusal = StatusError(401, "missing or wrong API key: send the header `Authorization: Bearer KEY`")
            await error_response(refusal)(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        headers = Headers(scope=scope)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        if path in _OPEN_PATHS or (path == "/memory" and wants_page(headers)):  # the page itself holds no data
            return True
        scheme, _, key = headers.get("authorization", "").partition(" ")
        digest = hashlib.sha256(key.strip().encode("latin-1")).digest()
        return scheme.lower() == "bearer" and any(hmac.compare_digest(digest, known) for known in self._digests)


class SendRequestId:
    """Echoes the client's X-Request-Id, or makes one."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["X-Request-Id"] = (
                    given_request_id(Headers(scope=scope)) or uuid.uuid4().hex
                )
            await send(message)

        await self._app(scope, receive, send_with_id)


class SetRootPath:
    """uvicorn's own setting would double the prefix if the proxy left it on."""

    def __init__(self, app: ASGIApp, root_path: str) -> None:
        self._app = app
        self._root_path = root_path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["root_path"] = self._root_path
        await self._app(scope, receive, send)


def given_request_id(headers: Headers) -> str | None:
    given = headers.get("x-request-id", "")
    return given if _REQUEST_ID.fullmatch(given) else None
