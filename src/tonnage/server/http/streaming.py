"""Responses that are written at the client's pace, and dropped the moment that it leaves."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tonnage.server.http.errors import error_body, error_response
from tonnage.server.http.json_stream import json_pieces

_JSON = [(b"content-type", b"application/json")]
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would hold events back
]

Writer = Callable[[Scope, Receive, Send], Coroutine[Any, Any, None]]


class WatchedResponse(Response):
    """A response that watches for a disconnect. It runs `write` until that ends or the client leaves, then `close`."""

    def __init__(self, write: Writer, close: Callable[[], None]) -> None:
        super().__init__()
        self._write = write
        self._close = close

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await _race(self._write(scope, receive, send), _disconnect(receive))
        finally:
            self._close()


def json_response(value: object, close: Callable[[], None]) -> Response:
    return WatchedResponse(lambda scope, receive, send: send_json(send, value), close)


class EventStream:
    """A stream of server-sent events."""

    def __init__(self, send: Send) -> None:
        self.turn = asyncio.Lock()  # held for a whole event, which may take several writes
        self._send = send
        self._written_at = time.monotonic()

    def write(self, data: bytes) -> Awaitable[None]:
        self._written_at = time.monotonic()
        return self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def write_large(self, event: object) -> None:
        await _write_pieces(self.write, json_pieces(event, b"data: ", b"\n\n"))

    async def send(self, event: object) -> None:
        async with self.turn:
            await self.write_large(event)

    async def write_named(self, event: dict[str, Any]) -> None:
        """Write an event under the name that is its `type`."""
        await _write_pieces(self.write, json_pieces(event, b"event: %b\ndata: " % event["type"].encode(), b"\n\n"))

    async def write_comment(self) -> None:
        await self.write(b": keep-alive\n\n")

    async def keep_alive(self, interval_seconds: float, ping: "Producer") -> None:
        """Run `ping` after each silence of this length."""
        while True:
            await asyncio.sleep(self._written_at + interval_seconds - time.monotonic())
            async with self.turn:
                if time.monotonic() >= self._written_at + interval_seconds:
                    await ping(self)


Producer = Callable[[EventStream], Coroutine[Any, Any, None]]


async def send_events(
    send: Send,
    produce: Producer,
    keep_alive_seconds: float,
    ping: Producer = EventStream.write_comment,
    last: bytes = b"data: [DONE]\n\n",
) -> None:
    """A response of server-sent events. An error from `produce` is the one before `last`."""
    await send({"type": "http.response.start", "status": 200, "headers": [*_EVENT_HEADERS]})
    events, ending = EventStream(send), b""
    try:
        if keep_alive_seconds:
            await _race(produce(events), events.keep_alive(keep_alive_seconds, ping))
        else:
            await produce(events)
    except Exception as error:
        ending = b"data: %b\n\n" % to_json(error_body(error))
    await send({"type": "http.response.body", "body": ending + last})


async def send_json(send: Send, value: object) -> None:
    """A reply of one piece has a length; a longer one is chunked."""
    pieces = json_pieces(value)
    start = next(pieces) + (second := next(pieces, b""))
    length = [] if second else [(b"content-length", b"%d" % len(start))]
    await send({"type": "http.response.start", "status": 200, "headers": [*_JSON, *length]})
    await send({"type": "http.response.body", "body": start, "more_body": bool(second)})
    if second:
        del start, second
        await send_rest(send, pieces)


async def send_rest(send: Send, pieces: Iterator[bytes]) -> None:
    """The rest of a response's body, and its end."""
    await _write_pieces(lambda piece: send({"type": "http.response.body", "body": piece, "more_body": True}), pieces)
    await send({"type": "http.response.body"})


async def send_error(error: Exception, scope: Scope, receive: Receive, send: Send) -> None:
    """For a request that failed in the engine."""
    response = error_response(error, scope["path"])
    error.__traceback__ = None  # its frames hold the request, which holds the error
    await response(scope, receive, send)


async def _write_pieces(write: Callable[[bytes], Awaitable[None]], pieces: Iterator[bytes]) -> None:
    for piece in pieces:
        await write(piece)
        await asyncio.sleep(0)  # a write to a fast reader never waits, and other clients need their turn


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _race(*work: Coroutine[Any, Any, None]) -> None:
    """Until the first ends, with its exception if it has one."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    for task in done:
        task.result()
