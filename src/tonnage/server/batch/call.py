"""Calls the server's ASGI app in this process, as a client would over a socket."""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message

from tonnage.server.batch.requests import HttpRequest


class Failure(NamedTuple):
    """A reply whose status is not 200."""

    status: int
    body: dict[str, Any]

    @property
    def message(self) -> str:
        return str(self.body["error"]["message"])


class AppCall:
    """One request. A successful reply goes to `write` in pieces, as one JSON value; a text becomes a JSON string."""

    def __init__(self, request: HttpRequest, write: Callable[[bytes], None]) -> None:
        headers = {"content-type": request.content_type, "content-length": str(len(request.body))}
        self._scope = {"type": "http", "method": "POST", "path": request.path, "query_string": b""}
        self._scope["headers"] = Headers(headers).raw
        self._body: bytes | None = request.body
        self._write = write
        self._status, self._is_json = 0, True
        self._held = bytearray()  # an error, or a transcript

    async def run(self, app: ASGIApp) -> Failure | None:
        try:
            await app(self._scope, self._receive, self._send)
        except Exception:
            if self._status != 500:  # Starlette answers an unforeseen error, and then raises it again
                raise
        if self._status != 200:
            return Failure(self._status, from_json(self._held))
        if not self._is_json:
            self._write(to_json(self._held.decode()))
        return None

    async def _receive(self) -> Message:
        """The body is handed over for good, as the route holds it under a lease of its own."""
        if self._body is None:
            await asyncio.Future()  # this client never leaves
        body, self._body = self._body, None
        return {"type": "http.request", "body": body}

    async def _send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._status = message["status"]
            self._is_json = Headers(scope=message).get("content-type", "").startswith("application/json")
        elif self._status == 200 and self._is_json:
            self._write(message.get("body", b""))
        else:
            self._held += message.get("body", b"")
