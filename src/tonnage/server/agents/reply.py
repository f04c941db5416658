"""An agent's reply: the chat service's events, gathered into blocks that a protocol writes whole or as a stream."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic_core import from_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tonnage.core.sizes import KIB
from tonnage.server.http.streaming import EventStream, WatchedResponse, send_error, send_events, send_json
from tonnage.server.serving.body import parsing_bytes
from tonnage.server.serving.chat import ChatReply
from tonnage.server.serving.request_context import RequestContext, Usage
from tonnage.text.parsers.events import FinishEvent, ReasoningEvent, ReplyEvent, ToolCallEvent

Event = dict[str, Any]

# Coding agents give up on a stream that is silent for five minutes, and their first prompt can take longer.
KEEP_ALIVE_SECONDS = 15

_BLOCK_BYTES = 768
_TOKEN_TEXT_BYTES = 8  # the engine has leased this much for each token's text, and keeps none of a stream's
_SPARE_BYTES = 16 * KIB  # leased at the start, so that an ordinary reply never needs more


@dataclass(slots=True)
class Block:
    """A run of one kind of output: an item of Responses, or a content block of Messages."""

    kind: Literal["reasoning", "text", "call"]
    index: int
    name: str = ""  # of the function
    call_id: str = ""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    text: bytearray = field(default_factory=bytearray)  # in UTF-8; a call's arguments
    is_cut: bool = False


class ReplyWriter(ABC):
    """One protocol's form of a reply. It keeps nothing of the request's body that it has not leased."""

    def __init__(self, ctx: RequestContext, with_reasoning: bool = True, only_caches: bool = False) -> None:
        """A request that `only_caches` its prompt runs for one token, which is not shown."""
        self.ctx = ctx
        self.blocks: list[Block] = []
        self.finish: FinishEvent | None = None
        self._is_over = False
        self._with_reasoning, self.only_caches = with_reasoning, only_caches
        self._kept_bytes, self._held_bytes = 0, _SPARE_BYTES
        ctx.hold(_SPARE_BYTES, "max_tokens")

    @abstractmethod
    def begun(self) -> Iterable[Event]: ...

    @abstractmethod
    def opened(self, block: Block) -> Iterable[Event]: ...

    @abstractmethod
    def extended(self, block: Block, text: str) -> Iterable[Event]: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterable[Event]: ...

    @abstractmethod
    def ended(self, finish: FinishEvent) -> Iterable[Event]: ...

    @abstractmethod
    def failed(self, error: Exception) -> Iterable[Event]: ...

    @abstractmethod
    def ping(self) -> Event:
        """An event that adds nothing. A comment would not do, since clients time the silence between events."""

    @abstractmethod
    def whole(self) -> object:
        """The reply that is not streamed, once it has ended."""

    def response(self, reply: ChatReply, is_streamed: bool, keep_alive_seconds: float) -> Response:
        async def stream(scope: Scope, receive: Receive, send: Send) -> None:
            seconds = keep_alive_seconds or KEEP_ALIVE_SECONDS
            await send_events(send, lambda events: self._forward(reply, events), seconds, self._write_ping, last=b"")

        async def whole(scope: Scope, receive: Receive, send: Send) -> None:
            try:
                async for events in self._read(reply):
                    for _ in events:
                        pass
                value = self.whole()
            except Exception as error:
                return await send_error(error, scope, receive, send)
            await send_json(send, value)

        return WatchedResponse(stream if is_streamed else whole, self.close)

    def refusal(self, error: Exception) -> Response:
        """A stream that fails at once."""
        events = [*self.begun(), *self.failed(error)]

        async def stream(scope: Scope, receive: Receive, send: Send) -> None:
            await send_events(send, lambda stream: self._write(stream, events), 0, last=b"")

        return WatchedResponse(stream, self.close)

    def close(self) -> None:
        self.ctx.close()

    def usage(self) -> Usage:
        """Without the one token of a request that only caches its prompt."""
        usage = self.ctx.usage()
        return usage._replace(completion_tokens=0, reasoning_tokens=None) if self.only_caches else usage

    def parsed_arguments(self, block: Block, keep_cut_strings: bool = False) -> dict[str, Any] | None:
        """A call's arguments, as far as they are written. None if they are no JSON object."""
        raw = bytes(block.text)
        needed_bytes = parsing_bytes(raw)
        self.ctx.hold(needed_bytes, "max_tokens")
        try:
            partial: Any = "trailing-strings" if keep_cut_strings else "on"
            value = from_json(raw or b"{}", allow_inf_nan=False, allow_partial=partial if block.is_cut else "off")
        except ValueError:
            return None
        finally:
            self.ctx.hold(-needed_bytes, "max_tokens")
        return value if isinstance(value, dict) else None

    async def _forward(self, reply: ChatReply, stream: EventStream) -> None:
        try:
            await self._write(stream, self.begun())
            async for events in self._read(reply):
                await self._write(stream, events)
        except Exception as error:
            self._is_over = True
            await self._write(stream, self.failed(error))
            error.__traceback__ = None  # its frames hold the request, which holds the error

    async def _write(self, stream: EventStream, events: Iterable[Event]) -> None:
        async with stream.turn:
            for event in events:
                await stream.write_named(event)

    async def _write_ping(self, stream: EventStream) -> None:
        if not self._is_over:
            await stream.write_named(self.ping())

    async def _read(self, reply: ChatReply) -> AsyncIterator[Iterator[Event]]:
        """The protocol's events, made as they are read. An event holds its block's text, and not a copy."""
        async for delta in self.ctx.deltas(self.ctx.prompts[0]):
            for event in reply.events(delta):
                yield self._take(event)

    def _take(self, event: ReplyEvent) -> Iterator[Event]:
        last = self.blocks[-1] if self.blocks else None
        if isinstance(event, FinishEvent):
            self.finish, self._is_over = event, True
            if last:
                is_broken_call = last.kind == "call" and event.reason != "tool_calls"
                last.is_cut = is_broken_call or event.reason not in ("stop", "tool_calls")
                yield from self.closed(last)
            yield from self.ended(event)
            return
        block, text = self._block_for(event, last)
        if block is None or self.only_caches:
            return
        if block is not last:
            if last:
                yield from self.closed(last)
            self.blocks.append(block)
            self.keep(_BLOCK_BYTES + len(block.name))
            yield from self.opened(block)
        if text:
            encoded = text.encode()
            self.keep(len(encoded))
            block.text += encoded
            yield from self.extended(block, text)

    def _block_for(self, event: Any, last: Block | None) -> tuple[Block | None, str]:
        """The block that an event begins or extends, if it is shown at all, and its text."""
        if isinstance(event, ToolCallEvent):
            if event.name is None:
                return last, event.arguments
            return Block("call", len(self.blocks), event.name, event.id or ""), event.arguments
        kind: Literal["reasoning", "text"] = "reasoning" if isinstance(event, ReasoningEvent) else "text"
        if not event.text or (kind == "reasoning" and not self._with_reasoning):
            return None, ""
        return (last if last and last.kind == kind else Block(kind, len(self.blocks))), event.text

    def keep(self, more_bytes: int) -> None:
        """Count bytes that stay until the reply has been sent, and lease what is not covered yet."""
        self._kept_bytes += more_bytes
        short_bytes = self._kept_bytes - self._held_bytes - _TOKEN_TEXT_BYTES * self.ctx.usage().completion_tokens
        if short_bytes > 0:
            self.ctx.hold(short_bytes, "max_tokens")
            self._held_bytes += short_bytes
