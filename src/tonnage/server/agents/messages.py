"""Anthropic's Messages API: its routes, and its form of a reply."""

import base64
import uuid
from collections.abc import Iterator
from typing import Any

from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response

from tonnage.server.agents.messages_request import SIGNATURE, CountTokensRequest, MessagesRequest
from tonnage.server.agents.reply import Block, Event, ReplyWriter
from tonnage.server.http.errors import anthropic_error_body, error_body
from tonnage.server.http.json_stream import Encoded
from tonnage.server.http.streaming import json_response
from tonnage.server.protocol.route import ENDPOINTS, Route
from tonnage.server.serving.chat import ChatService
from tonnage.server.serving.request_context import RequestContext
from tonnage.server.serving.state import ServerState
from tonnage.text.parsers.events import FinishEvent

# A block's delta: its type, and the key of its text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesRoutes:
    """The handlers of /v1/messages and /v1/messages/count_tokens."""

    def __init__(self, server: ServerState) -> None:
        self._server = server
        self._chats = ChatService(server)
        self._can_budget = bool(server.engine.reasoning_parser or server.engine.args.reasoning_config)

    def routes(self) -> list[Route]:
        return [
            *ENDPOINTS["messages"].routes(self.create_message, MessagesRequest),
            *ENDPOINTS["count_tokens"].routes(self.count_tokens, CountTokensRequest),
        ]

    async def create_message(self, request: Request) -> Response:
        """Answer a conversation in Anthropic's Messages API, whole or as server-sent events."""
        server, message_id = self._server, uuid.uuid4().hex
        async with server.read(request, MessagesRequest) as body:
            with server.open_request(RequestContext, request, "msg", body.request_id or message_id) as ctx:
                reply = await self._chats.start(ctx, body.to_chat(self._can_budget))
                writer = MessageWriter(ctx, f"msg_{message_id}", body, server)
                return writer.response(reply, body.stream, server.server_args.sse_keep_alive_interval)

    async def count_tokens(self, request: Request) -> Response:
        """The number of tokens in the prompt that /v1/messages would make of this body."""
        async with self._server.read(request, CountTokensRequest) as body:
            return json_response({"input_tokens": await self._chats.count_tokens(body.to_chat())}, lambda: None)


class MessageWriter(ReplyWriter):
    """Writes a reply as Anthropic's message."""

    def __init__(self, ctx: RequestContext, message_id: str, body: MessagesRequest, server: ServerState) -> None:
        super().__init__(ctx, only_caches=body.max_tokens == 0)
        self._envelope = {
            "id": message_id,
            "type": "message",
            "role": "assistant",
            "model": server.model_name_for(body),
        }
        self._omits_thinking = body.thinking is not None and body.thinking.display not in (None, "summarized")
        self._room_tokens = server.engine.model_config.max_model_len - ctx.usage().prompt_tokens
        self._max_tokens = body.max_tokens

    def begun(self) -> Iterator[Event]:
        message = {**self._envelope, "content": [], **self._stop_fields(), "usage": self._usage()}
        yield {"type": "message_start", "message": message}

    def opened(self, block: Block) -> Iterator[Event]:
        yield {"type": "content_block_start", "index": block.index, "content_block": self._content(block, False)}

    def extended(self, block: Block, text: str) -> Iterator[Event]:
        if not (block.kind == "reasoning" and self._omits_thinking):
            kind, key = _DELTAS[block.kind]
            yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}

    def closed(self, block: Block) -> Iterator[Event]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": self._signature(block)}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self, finish: FinishEvent) -> Iterator[Event]:
        yield {"type": "message_delta", "delta": self._stop_fields(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def failed(self, error: Exception) -> Iterator[Event]:
        yield anthropic_error_body(error, error_body(error))

    def ping(self) -> Event:
        return {"type": "ping"}

    def whole(self) -> object:
        content = [self._content(block, True) for block in self.blocks]
        return {**self._envelope, "content": content, **self._stop_fields(), "usage": self._usage()}

    def _content(self, block: Block, is_whole: bool) -> dict[str, Any]:
        text = block.text if is_whole else ""
        if block.kind == "text":
            return {"type": "text", "text": text}
        if block.kind == "reasoning":
            signature = self._signature(block) if is_whole else ""
            return {"type": "thinking", "thinking": "" if self._omits_thinking else text, "signature": signature}
        given = self._input(block) if is_whole else {}
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": given}

    def _input(self, block: Block) -> object:
        """What the model wrote in place of JSON is passed on, so that the client can tell it of its mistake."""
        arguments = self.parsed_arguments(block)
        if arguments is None:
            return {"INVALID_JSON": block.text}
        encoded = to_json(arguments, inf_nan_mode="null")
        self.keep(len(encoded))
        return Encoded(encoded)

    def _signature(self, block: Block) -> str:
        if not self._omits_thinking:
            return SIGNATURE
        signature = SIGNATURE + base64.b64encode(block.text).decode()
        self.keep(len(signature))
        return signature

    def _stop_fields(self) -> dict[str, Any]:
        sequence = None
        if self.finish is None:
            reason = None
        elif self.finish.reason == "tool_calls":
            reason = "tool_use"
        elif self.finish.reason != "stop" or self.only_caches:
            is_context_full = self._room_tokens <= self.usage().completion_tokens < self._max_tokens
            reason = "model_context_window_exceeded" if is_context_full else "max_tokens"
        elif isinstance(self.finish.stop_reason, str):
            reason, sequence = "stop_sequence", self.finish.stop_reason
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> dict[str, Any]:
        """Anthropic's `input_tokens` leaves out the cached ones, which are known from the first token on."""
        usage = self.usage()
        thinking = None if usage.reasoning_tokens is None else {"thinking_tokens": usage.reasoning_tokens}
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": thinking,
        }
