"""A reply in the form of OpenAI's Responses API: its output items, and the events of its stream."""

import contextlib
import itertools
import sys
import time
from collections.abc import Iterator
from typing import Any

from pydantic_core import to_json

from tonnage.core.errors import InputError, OverloadedError
from tonnage.server.agents.reply import Block, Event, ReplyWriter
from tonnage.server.agents.response_store import Record, ResponseStore
from tonnage.server.agents.responses_request import CUSTOM_INPUT, DeclaredTool, ResponsesRequest
from tonnage.server.http.errors import error_body
from tonnage.server.http.json_stream import Encoded, json_pieces
from tonnage.server.serving.request_context import RequestContext
from tonnage.server.serving.state import ServerState
from tonnage.text.parsers.events import FinishEvent

# By an item's type: the prefix of its id, the stem of its events' types, and the key of its text.
_ITEMS = {
    "reasoning": ("rs", "response.reasoning_text", "text"),
    "message": ("msg", "response.output_text", "text"),
    "function_call": ("fc", "response.function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "response.custom_tool_call_input", "input"),
}
_ERROR_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}
_TOOL_BYTES = 256  # beside the text of its names


class ResponseWriter(ReplyWriter):
    """Writes a reply as OpenAI's response."""

    def __init__(
        self,
        ctx: RequestContext,
        response_id: str,
        body: ResponsesRequest,
        tools: dict[str, DeclaredTool],
        server: ServerState,
    ) -> None:
        super().__init__(ctx, body.include_reasoning, body.only_caches)
        self._id, self._model_name = response_id, server.model_name_for(body)
        self._tools = {name: tool for name, tool in tools.items() if tool != DeclaredTool(name)}
        echoed = body.echoed(server.engine.default_sampling_params)
        self._echoed = {name: Encoded(to_json(value, inf_nan_mode="null")) for name, value in echoed.items()}
        tool_bytes = sum(_TOOL_BYTES + 3 * sys.getsizeof(name) for name in self._tools)
        ctx.hold(tool_bytes + sum(len(value.data) for value in self._echoed.values()), "tools")
        self._reserve = server.engine.reserve
        self._numbers = itertools.count()
        self._status, self._ended_at = "in_progress", 0
        self._store: ResponseStore | None = None
        self._input: Record | None = None

    def store_in(self, store: ResponseStore, history: Record | None, input_items: bytes) -> None:
        """Store the response when it ends. One that there is no room for has `store: false`."""
        if record := store.record(self.ctx.key_index, input_items, history):
            self._store, self._input = store, record

    def close(self) -> None:
        self._input = None  # which frees its room, unless the response was stored
        super().close()

    def begun(self) -> Iterator[Event]:
        yield self._event("response.created", response=self.whole())
        yield self._event("response.in_progress", response=self.whole())

    def opened(self, block: Block) -> Iterator[Event]:
        yield self._event("response.output_item.added", output_index=block.index, item=self._item(block, False))
        if block.kind != "call":
            yield self._about(block, "response.content_part.added", part=self._part(block, ""))

    def extended(self, block: Block, text: str) -> Iterator[Event]:
        if self._type(block) != "custom_tool_call":  # its input is known once its arguments are
            yield self._text_event(block, "delta", "delta", text)

    def closed(self, block: Block) -> Iterator[Event]:
        kind = self._type(block)
        if kind == "custom_tool_call":
            block.text = self._custom_input(block)
            yield self._text_event(block, "delta", "delta", block.text)
        yield self._text_event(block, "done", _ITEMS[kind][2], block.text)
        if block.kind != "call":
            yield self._about(block, "response.content_part.done", part=self._part(block, block.text))
        yield self._event("response.output_item.done", output_index=block.index, item=self._item(block, True))

    def ended(self, finish: FinishEvent) -> Iterator[Event]:
        self._status = "completed" if finish.reason in ("stop", "tool_calls") or self.only_caches else "incomplete"
        self._ended_at = int(time.time())
        if self._store and not self._add_to(self._store):
            self._store = None
        yield self._event(f"response.{self._status}", response=self.whole())

    def failed(self, error: Exception) -> Iterator[Event]:
        """OpenAI's SDK raises at the first event's `error`, and Codex reads the second."""
        body = error_body(error)
        detail = body["error"]
        if not isinstance(detail["code"], str):
            detail["code"] = _ERROR_CODES.get(body["code"], "server_error")
        self._status, self._store = "failed", None
        flat = {key: detail[key] for key in ("code", "message", "param")}
        yield self._event("error", **flat, error=detail)
        yield self._event("response.failed", response=self.whole() | {"error": flat})

    def ping(self) -> Event:
        if self.blocks:
            return self._text_event(self.blocks[-1], "delta", "delta", "")
        return self._event("response.in_progress", response=self.whole())

    def whole(self) -> dict[str, Any]:
        return {
            "id": self._id,
            "object": "response",
            "created_at": int(self.ctx.created),
            "completed_at": self._ended_at if self._status == "completed" else None,
            "model": self._model_name,
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": self._output() if self._ended_at else [],
            "usage": self._usage() if self._ended_at else None,
            "store": self._store is not None,
            "background": False,
            **self._echoed,
        }

    def _add_to(self, store: ResponseStore) -> bool:
        output = self._record(store, self._output(), self._input)
        response = output and self._record(store, self.whole(), output)
        if response is not None:
            store.add(self.ctx.key_index, self._id, response)
        return response is not None

    def _record(self, store: ResponseStore, value: object, previous: Record | None) -> Record | None:
        data = bytearray()
        with contextlib.suppress(InputError, OverloadedError), self._reserve.lease(0) as lease:
            for piece in json_pieces(value):
                lease.resize(2 * (len(data) + len(piece)))  # it is copied
                data += piece
            return store.record(self.ctx.key_index, bytes(data), previous)
        return None

    def _output(self) -> Iterator[dict[str, Any]]:
        return (self._item(block, True) for block in self.blocks)

    def _type(self, block: Block) -> str:
        if block.kind != "call":
            return "message" if block.kind == "text" else "reasoning"
        return "custom_tool_call" if self._tool(block).is_custom else "function_call"

    def _tool(self, block: Block) -> DeclaredTool:
        return self._tools.get(block.name) or DeclaredTool(block.name)

    def _item(self, block: Block, is_whole: bool) -> dict[str, Any]:
        kind = self._type(block)
        status = ("incomplete" if block.is_cut else "completed") if is_whole else "in_progress"
        item = {"id": f"{_ITEMS[kind][0]}_{block.id}", "type": kind, "status": status}
        if block.kind == "call":
            tool = self._tool(block)
            call = {"call_id": block.call_id, "name": tool.name, _ITEMS[kind][2]: block.text if is_whole else ""}
            return {**item, **call, **({"namespace": tool.namespace} if tool.namespace else {})}
        content = [self._part(block, block.text)] if is_whole else []
        return {**item, "content": content, **({"role": "assistant"} if kind == "message" else {"summary": []})}

    def _part(self, block: Block, text: str | bytearray) -> dict[str, Any]:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}

    def _custom_input(self, block: Block) -> bytearray:
        """Arguments of another shape are passed on as they are, so that the tool can tell the model of its mistake."""
        arguments = self.parsed_arguments(block, keep_cut_strings=True)
        if arguments == {}:
            return bytearray()
        text = arguments.get(CUSTOM_INPUT) if arguments else None
        return bytearray(text, "utf-8") if isinstance(text, str) else block.text

    def _text_event(self, block: Block, ending: str, key: str, text: str | bytearray) -> Event:
        event = self._about(block, f"{_ITEMS[self._type(block)][1]}.{ending}", **{key: text})
        if block.kind == "text":
            event["logprobs"] = []
        elif block.kind == "call" and ending == "done":
            event["name"] = self._tool(block).name
        return event

    def _about(self, block: Block, kind: str, **fields: object) -> Event:
        place = {"item_id": f"{_ITEMS[self._type(block)][0]}_{block.id}", "output_index": block.index}
        return self._event(kind, **place, **({} if block.kind == "call" else {"content_index": 0}), **fields)

    def _event(self, kind: str, **fields: object) -> Event:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}

    def _usage(self) -> dict[str, Any]:
        usage = self.usage()
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens or 0},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
