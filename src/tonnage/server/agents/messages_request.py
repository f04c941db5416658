"""The body of /v1/messages, and its translation into a chat request."""

import base64
import re
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, Field
from pydantic_core import to_json

from tonnage.core.errors import InputError
from tonnage.server.agents.history import History, Image, Part
from tonnage.server.agents.request import AgentChat, AgentRequest, Item, function_tool
from tonnage.server.protocol.requests import Items, Messages, Name, ResponseFormat

# A thinking block's signature. Where the thinking is omitted, its text follows in base64, for the next turn.
SIGNATURE = "tonnage.1."

# Claude Code begins its system prompt with this line, whose hash differs in each request.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")

Tools = dict[str, dict[str, Any]]  # by name


class Thinking(BaseModel, defer_build=True):
    """Anthropic's `thinking`."""

    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: int | None = Field(None, ge=0, lt=2**63)
    display: Name | None = None


class OutputConfig(BaseModel, defer_build=True):
    """Anthropic's `output_config`."""

    effort: Name | None = None
    format: ResponseFormat | None = None
    task_budget: None = None


class ToolChoice(BaseModel, defer_build=True):
    """Anthropic's `tool_choice`."""

    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None
    disable_parallel_tool_use: bool | None = None

    def for_chat(self) -> str | dict[str, Any]:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class CountTokensRequest(AgentRequest):
    """The body of /v1/messages/count_tokens."""

    # The SDK's other fields concern billing, routing, refusals and the lifetime of the cache.
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "compaction": (),
        "container": (),
        "mcp_servers": ([],),
        "resumption": ({"type": "disabled"},),
        "thread": (),
    }

    messages: Messages = Field(min_length=1, examples=[[{"role": "user", "content": "Hello!"}]])
    system: str | Items[dict[str, Any]] = Field("", description="a string or a list of text blocks")
    tools: Items[dict[str, Any]] = []
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: ResponseFormat | None = None  # the older place of output_config.format
    context_management: dict[str, Any] = {}
    stop_sequences: Items[str] | None = None

    def to_chat(self, can_budget: bool = False) -> AgentChat:
        """Agents send a thinking budget to every model, so it counts only if the server `can_budget` reasoning."""
        history, config = History(), self.output_config or OutputConfig()
        tools = {tool.get("name", str, ""): _tool(tool) for tool in Item.each(self.tools, "tools")}
        system = [{"type": "text", "text": self.system}] if isinstance(self.system, str) else self.system
        history.add_content("system", _instructions(Item.each(system, "system"), tools))
        messages, effort = Item.each(self.messages, "messages"), config.effort
        last_user = max((at for at, each in enumerate(self.messages) if each.get("role") == "user"), default=0)
        for index, message in enumerate(messages):
            role, blocks = message.get("role", str), message.children("content")
            if role == "user":
                _add_user_blocks(history, blocks)
            elif role == "assistant":
                _add_assistant_blocks(history, blocks)
            elif role == "system":
                effort = message.child("output_config", {}).get("effort", str, "") or effort
                instructions = _instructions(blocks, tools)
                if index > last_user or message.fields.get("clear_at") != "next_user_message":
                    history.add_content("system", instructions)
            else:
                raise message.unsupported("role", "use user, assistant or system")
        _apply_edits(history, Item(self.context_management, "context_management", "context_management"))
        return self.as_chat(
            **history.chat_fields("messages", continues=True),
            **self._thinking_fields(effort, can_budget),
            tools=list(tools.values()),
            tool_choice=self.tool_choice and self.tool_choice.for_chat(),
            parallel_tool_calls=not (self.tool_choice and self.tool_choice.disable_parallel_tool_use),
            response_format=config.format or self.output_format,
            stop=self.stop_sequences or None,
            max_tokens=self.max_tokens or 1,
        )

    def _thinking_fields(self, effort: str | None, can_budget: bool) -> dict[str, Any]:
        """Without `thinking`, the model thinks if its template or the server's defaults say so."""
        if self.thinking is None:
            return {"reasoning_effort": effort}
        if self.thinking.type in ("disabled", "between_tools"):
            return {"reasoning_effort": "none"}
        return {
            "reasoning_effort": effort,
            "thinking_token_budget": self.thinking.budget_tokens if can_budget else None,
            "chat_template_kwargs": {"enable_thinking": True} | self.chat_template_kwargs,
        }


class MessagesRequest(CountTokensRequest):
    """The body of /v1/messages."""

    max_tokens: int = Field(ge=0, lt=2**63, examples=[256])  # 0 only caches the prompt


def _tool(tool: Item) -> dict[str, Any]:
    if tool.get("type", str, "custom") != "custom":
        raise tool.unsupported("type", "send only tools that have an input_schema, which the client runs")
    examples = tool.get("input_examples", list, [])
    notes = [f"Example inputs: {to_json(examples).decode()}"] if examples else []
    return function_tool(tool, tool.get("name", str), notes, tool.get("input_schema", dict))


def _instructions(blocks: list[Item], tools: Tools) -> list[Part]:
    """The text of a system message. Its other blocks change `tools`."""
    parts: list[Part] = []
    for block in blocks:
        kind = block.get("type", str)
        if kind == "text":
            parts.append(_BILLING_HEADER.sub("", block.get("text", str)))
        elif kind == "tool_removal":
            tools.pop(block.child("tool").get("name", str), None)
        elif kind == "tool_addition":
            _add_tool(block.child("tool"), tools)
        else:
            raise block.unsupported("type", "a system message holds text")
    return parts


def _add_tool(added: Item, tools: Tools) -> None:
    if added.get("type", str) == "tool_definition":
        tool = added.child("definition")
        tools[tool.get("name", str, "")] = _tool(tool)
    elif added.get("name", str) in tools:
        tools[added.get("name", str)]["function"].pop("defer_loading", None)
    else:
        raise added.error("is not among the tools: send its definition")


def _add_user_blocks(history: History, blocks: list[Item]) -> None:
    parts: list[Part] = []
    for block in blocks:
        if block.get("type", str) != "tool_result":
            parts += _parts(block)
            continue
        if block.fields.get("status") == "running":
            raise block.unsupported("status", "send a call's result once it has ended")
        has_failed = block.get("is_error", bool, False) or block.fields.get("status") == "failed"
        result = [part for each in block.children("content", []) for part in _parts(each)]
        history.add_result(block.get("tool_use_id", str), ["Error:", *result] if has_failed else result)
    history.add_content("user", parts)


def _add_assistant_blocks(history: History, blocks: list[Item]) -> None:
    parts: list[Part] = []
    for block in blocks:
        kind = block.get("type", str)
        if kind == "tool_use":
            history.add_call(block.get("id", str), block.get("name", str), block.get("input", dict, {}))
        elif kind == "thinking":
            history.add_reasoning(block.get("thinking", str, "") or _omitted_thinking(block))
        elif kind != "redacted_thinking":  # another model's, which only that model can read
            parts += _parts(block)
    history.add_content("assistant", parts)


def _omitted_thinking(block: Item) -> str:
    signature = block.get("signature", str, "")
    try:
        return base64.b64decode(signature[len(SIGNATURE) :]).decode() if signature.startswith(SIGNATURE) else ""
    except ValueError:
        raise block.error("has a signature that was changed: send it back as it came") from None


def _parts(block: Item) -> list[Part]:
    kind = block.get("type", str)
    if kind == "text":
        return [block.get("text", str)]
    if kind == "image":
        return [_image(block)]
    if kind == "tool_reference":
        return [block.get("tool_name", str)]
    if kind not in ("document", "search_result"):
        raise block.unsupported("type", "send text, images, documents of text, and calls of the client's own tools")
    if block.child("citations", {}).get("enabled", bool, False):
        raise block.error("asks for citations, which are not supported: turn them off")
    heading: list[Part] = [text for key in ("title", "context") if (text := block.get(key, str, ""))]
    if kind == "search_result":
        return [*heading, block.get("source", str), *(each.get("text", str) for each in block.children("content"))]
    source = block.child("source")
    if source.get("type", str) == "text":
        return [*heading, source.get("data", str)]
    if source.get("type", str) == "content":
        return [*heading, *(part for each in source.children("content") for part in _parts(each))]
    raise source.unsupported("type", "send a document as text, and not as a PDF or a file")


def _image(block: Item) -> Image:
    source, transformations = block.child("source"), block.child("transformations", {})
    if transformations.get("oversized_image", str, "downsize") != "downsize":
        raise transformations.unsupported("oversized_image", "a large image is always scaled down")
    if source.get("type", str) == "url":
        return Image(source.get("url", str))
    if source.get("type", str) == "base64":
        return Image(f"data:{source.get('media_type', str)};base64,{source.get('data', str)}")
    raise source.unsupported("type", "send an image as base64 or as a url")


def _apply_edits(history: History, management: Item) -> None:
    kept_turns = []
    for edit in management.children("edits", []):
        if not edit.get("type", str).startswith("clear_thinking_"):
            raise edit.unsupported("type", "shorten the history in the client")
        keep = edit.fields.get("keep") or {"value": 1}
        if keep in ("all", {"type": "all"}):
            continue
        if not isinstance(keep, dict) or not isinstance(keep.get("value"), int):
            raise InputError(f'{edit.place}.keep must be "all" or have a number as its value', "context_management")
        kept_turns.append(keep["value"])
    if kept_turns:
        history.forget_reasoning(min(kept_turns) + 1)  # the turn in progress, and that many before it
