"""Replies that are written at the client's pace, and dropped the moment that it leaves."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tonnage.server.choices import Form
from tonnage.server.errors import error_body, error_response
from tonnage.server.exchange import Exchange, Submitted
from tonnage.server.pieces import json_pieces

_JSON = [(b"content-type", b"application/json")]
EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would hold events back
]

Writer = Callable[[Scope, Receive, Send], Coroutine[Any, Any, None]]


class WatchedResponse(Response):
    """Runs `write` until it ends or the client leaves, and then `close`."""

    def __init__(self, write: Writer, close: Callable[[], None]) -> None:
        super().__init__()
        self._write = write
        self._close = close

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await race(self._write(scope, receive, send), _disconnect(receive))
        finally:
            self._close()


def json_response(value: object, close: Callable[[], None]) -> Response:
    return WatchedResponse(lambda scope, receive, send: send_json(send, value), close)


@dataclass
class Reply:
    """A generation's reply, whole or as server-sent events."""

    exchange: Exchange
    form: Form
    model_name: str
    usage_at_end: bool
    usage_in_every_event: bool
    usage_details: bool
    keep_alive_seconds: float

    async def whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = self.exchange
        try:
            parts = [part for prompt in exchange.prompts async for part in exchange.parts(prompt)]
        except Exception as error:
            return await error_response(error)(scope, receive, send)
        reply = {**self._envelope, "choices": map(self.form.choice, parts), "usage": self._usage()}
        await send_json(send, reply | self.form.extras(exchange.prompts[0]))

    async def stream(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": [*EVENT_HEADERS]})
        events = Events(send)
        forward = self._forward_all(events)
        try:
            await (race(forward, events.keep_alive(self.keep_alive_seconds)) if self.keep_alive_seconds else forward)
            last = {**self._envelope, "choices": [], "usage": self._usage()} if self.usage_at_end else None
        except Exception as error:
            last = error_body(error)
        ending = b"" if last is None else b"data: %b\n\n" % to_json(last)
        await send({"type": "http.response.body", "body": ending + b"data: [DONE]\n\n"})

    @functools.cached_property
    def _envelope(self) -> dict[str, Any]:
        exchange, name = self.exchange, self.form.object_name
        return {"id": exchange.id, "object": name, "created": int(exchange.created), "model": self.model_name}

    def _usage(self) -> dict[str, Any]:
        return self.exchange.usage(self.usage_details)

    async def _forward_all(self, events: "Events") -> None:
        first, *others = self.exchange.prompts
        if not others:
            return await self._forward(first, events)
        tasks = [asyncio.create_task(self._forward(prompt, events)) for prompt in self.exchange.prompts]
        try:
            await asyncio.gather(*tasks)
        except Exception:
            await events.turn.acquire()  # so that no prompt is cut off in the middle of an event
            raise
        finally:
            for task in tasks:
                task.cancel()

    async def _forward(self, prompt: Submitted, events: "Events") -> None:
        extras = self.form.extras(prompt)
        async for part in self.exchange.parts(prompt):
            async with events.turn:
                event = {**self._envelope, "choices": [self.form.choice(part)], **extras}
                extras = {}
                if self.usage_in_every_event:
                    event["usage"] = self._usage()
                if self.form.is_plain:
                    await events.write(b"data: %b\n\n" % to_json(event))
                else:
                    await write_pieces(events.write, json_pieces(event, b"data: ", b"\n\n"))


class Events:
    def __init__(self, send: Send) -> None:
        self.turn = asyncio.Lock()  # held for a whole event, which may take several writes
        self._send = send
        self._written_at = time.monotonic()

    def write(self, data: bytes) -> Awaitable[None]:
        self._written_at = time.monotonic()
        return self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def keep_alive(self, interval_seconds: float) -> None:
        while True:
            await asyncio.sleep(self._written_at + interval_seconds - time.monotonic())
            async with self.turn:
                if time.monotonic() >= self._written_at + interval_seconds:
                    await self.write(b": keep-alive\n\n")


async def send_json(send: Send, value: object) -> None:
    """A reply of one piece has a length; a longer one is chunked."""
    pieces = json_pieces(value)
    start = next(pieces) + (second := next(pieces, b""))
    length = [] if second else [(b"content-length", b"%d" % len(start))]
    await send({"type": "http.response.start", "status": 200, "headers": [*_JSON, *length]})
    await send({"type": "http.response.body", "body": start, "more_body": bool(second)})
    if second:
        del start, second
        await write_pieces(Events(send).write, pieces)
        await send({"type": "http.response.body"})


async def write_pieces(write: Callable[[bytes], Awaitable[None]], pieces: Iterator[bytes]) -> None:
    for piece in pieces:
        await write(piece)
        await asyncio.sleep(0)  # a write to a fast reader never waits, and other clients need their turn


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def race(*work: Coroutine[Any, Any, None]) -> None:
    """Until the first ends, with its exception if it has one."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    for task in done:
        task.result()
