"""Pure ASGI middleware. Starlette's `BaseHTTPMiddleware` would hide disconnects from the routes."""

import hashlib
import hmac
import ipaddress
import re
import socket
import uuid
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tonnage.server.http.errors import StatusError, error_response

_OPEN_PATHS = frozenset({"", "/", "/health", "/ping", "/version", "/docs", "/openapi.json"})
_REQUEST_ID = re.compile(r"[!-~]{1,256}")
_KEY_INDEX = "tonnage.key_index"  # in the ASGI scope


def wants_page(headers: Headers) -> bool:
    return "text/html" in headers.get("accept", "")


def key_index(request: Request) -> int | None:
    """Which of the server's API keys the request came with."""
    index: int | None = request.scope.get(_KEY_INDEX)
    return index


class CheckAccess:
    """Middleware that checks the API key, and refuses requests that another site's page sends through a browser.

    Keys guard every path but the few that neither run the model nor show its state, so a new route starts guarded.
    """

    def __init__(self, app: ASGIApp, keys: Sequence[str], allowed_origins: Sequence[str], public_metrics: bool) -> None:
        self._app = app
        self._open_paths = _OPEN_PATHS | {"/metrics"} if public_metrics else _OPEN_PATHS
        self._digests = [hashlib.sha256(key.strip().encode()).digest() for key in keys]
        self._allowed_origins = frozenset(allowed_origins)
        machine = socket.gethostname().lower()
        self._own_names = {"localhost", machine, machine.partition(".")[0], f"{machine.partition('.')[0]}.local"}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (error_response(refusal, scope["path"]) if refusal else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> StatusError | None:
        headers = Headers(scope=scope)
        scope[_KEY_INDEX] = self._key_index(headers)
        if scope[_KEY_INDEX] is not None:
            return None
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        is_page = path == "/memory" and wants_page(headers)  # the page itself holds no data
        is_open = path in self._open_paths or is_page
        if self._digests and not is_open:
            return StatusError(401, "missing or wrong API key: send the header `Authorization: Bearer KEY`")
        origin = headers.get("origin")
        if origin is None or self._allowed_origins & {origin, "*"} or self._is_own(origin, headers.get("host", "")):
            return None
        return StatusError(403, f"a page from {origin[:200]!r} may not call this server: add it to --allowed-origins")

    def _key_index(self, headers: Headers) -> int | None:
        if not self._digests:
            return None
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for key in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            digest = hashlib.sha256(key.strip().encode("latin-1")).digest()
            matches = [hmac.compare_digest(digest, known) for known in self._digests]
            if any(matches):
                return matches.index(True)
        return None

    def _is_own(self, origin: str, host: str) -> bool:
        """Equal to Host is not enough: any site can point a name of its own at this machine."""
        if origin.lower() not in (f"http://{host.lower()}", f"https://{host.lower()}"):
            return False
        try:
            name = urlsplit(origin).hostname or ""
            return name in self._own_names or name.endswith(".localhost") or ipaddress.ip_address(name) is not None
        except ValueError:
            return False


class SendRequestId:
    """Middleware that echoes the client's X-Request-Id, or makes one."""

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
    """Middleware that applies --root-path. uvicorn's own setting would double the prefix if the proxy left it on."""

    def __init__(self, app: ASGIApp, root_path: str) -> None:
        self._app = app
        self._root_path = root_path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["root_path"] = self._root_path
        await self._app(scope, receive, send)


def given_request_id(headers: Headers) -> str | None:
    given = headers.get("x-request-id", "")
    return given if _REQUEST_ID.fullmatch(given) else None
