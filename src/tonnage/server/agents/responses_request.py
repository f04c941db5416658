"""The body of /v1/responses, and its translation into a chat request."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import BaseModel, Field
from pydantic_core import to_json

from tonnage.core.errors import InputError
from tonnage.server.agents.history import History, Image, Part
from tonnage.server.agents.request import AgentChat, AgentRequest, Item, function_tool
from tonnage.server.protocol.requests import Items, Messages, Name, ResponseFormat

# Models write their calls in JSON, so a custom tool is a function with one string parameter.
CUSTOM_INPUT = "input"
_CUSTOM_PARAMETERS = {"type": "object", "properties": {CUSTOM_INPUT: {"type": "string"}}, "required": [CUSTOM_INPUT]}

_ROLES = {"user": "user", "assistant": "assistant", "system": "system", "developer": "system"}
_MAX_NAME_CHARS = 126  # of a tool and of its namespace, so that the two fit in a function's name


class DeclaredTool(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class Reasoning(BaseModel, defer_build=True):
    """OpenAI's `reasoning`. The reasoning itself is returned, so no summary of it is written."""

    effort: Name | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: Literal["standard"] | None = None
    experimental: None = None


class Text(BaseModel, defer_build=True):
    """OpenAI's `text`."""

    format: ResponseFormat | None = None
    verbosity: Literal["medium"] | None = None


class CacheOptions(BaseModel, defer_build=True):
    """OpenAI's `prompt_cache_options`. Every prompt is cached, so only this field matters."""

    prewarm: bool | None = None


class ResponsesRequest(AgentRequest):
    """The body of /v1/responses."""

    # The SDK's other fields concern billing, routing, the lifetime of the cache, and hosted tools.
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "enable_response_messages": (False,),
        "image": ({}, {"context_compression": "auto"}, {"context_compression": "disabled"}),
        "moderation": (),
        "previous_input_messages": ([],),
        "prompt": (),
        "top_logprobs": (0,),
    }

    input: str | Messages = Field([], description="a string or a list of up to 32,768 items", examples=["Hello!"])
    instructions: str | None = None
    previous_response_id: Name | None = None
    store: bool = True
    max_output_tokens: int | None = Field(None, ge=1, lt=2**63)
    tools: Items[dict[str, Any]] = []
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = Field(
        "auto", description='"none", "auto", "required", or an object that names tools'
    )
    parallel_tool_calls: bool = True
    reasoning: Reasoning | None = None
    include_reasoning: bool = True
    text: Text | None = None
    include: Items[str] = []
    truncation: Literal["auto", "disabled"] = "disabled"
    prompt_cache_options: CacheOptions | None = None
    metadata: dict[str, Any] = {}

    @property
    def items(self) -> list[dict[str, Any]]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input

    @property
    def only_caches(self) -> bool:
        return bool(self.prompt_cache_options and self.prompt_cache_options.prewarm)

    def to_chat(self, earlier: list[dict[str, Any]]) -> tuple[AgentChat, dict[str, DeclaredTool]]:
        """Also the tools, by the names that the model calls them by. `earlier` are the previous responses' items."""
        if "message.output_text.logprobs" in self.include:
            raise InputError("include: logprobs are not supported on this route: use /v1/chat/completions", "include")
        history, tools, reasoning = History(), _Tools(), self.reasoning or Reasoning()
        tools.add(Item.each(self.tools, "tools"))
        history.add_content("system", [self.instructions or ""])
        for item in (*Item.each(earlier, "previous_response_id"), *Item.each(self.items, "input")):
            _add_item(history, tools, item)
        if reasoning.context == "current_turn":
            history.forget_reasoning(kept_turns=1)
        is_unfinished = bool(self.items) and self.items[-1].get("status") in ("in_progress", "incomplete")
        chat = self.as_chat(
            **history.chat_fields("input", continues=is_unfinished),
            tools=list(tools.functions.values()),
            tool_choice=self._tool_choice(tools),
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=reasoning.effort,
            response_format=self.text and self.text.format,
            max_tokens=1 if self.only_caches else self.max_output_tokens,
        )
        return chat, tools.declared

    def echoed(self, defaults: Mapping[str, Any]) -> dict[str, object]:
        """The request's settings that its response repeats. `defaults` are the model's for sampling."""
        names = ("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id")
        echoed = {name: getattr(self, name) for name in (*names, "tool_choice", "tools", "truncation")}
        for name in ("temperature", "top_p"):
            echoed[name] = defaults.get(name, 1.0) if getattr(self, name) is None else getattr(self, name)
        echoed["reasoning"] = {"effort": self.reasoning and self.reasoning.effort, "summary": None}
        given = self.text and self.text.format
        echoed["text"] = {"format": given.model_dump(by_alias=True, exclude_unset=True) if given else {"type": "text"}}
        return echoed

    def _tool_choice(self, tools: "_Tools") -> str | dict[str, Any]:
        if isinstance(self.tool_choice, str):
            return self.tool_choice
        choice = Item(self.tool_choice, "tool_choice", "tool_choice")
        if choice.get("type", str) != "allowed_tools":
            return tools.named(choice)
        allowed = [tools.named(each) for each in choice.children("tools")]
        return {"type": "allowed_tools", "mode": choice.get("mode", str, "auto"), "tools": allowed}


class _Tools:
    """A request's tools, each as a function with one flat name."""

    def __init__(self) -> None:
        self.functions: dict[str, dict[str, Any]] = {}
        self.declared: dict[str, DeclaredTool] = {}
        self._by_own_name: dict[str, str] = {}

    def add(self, tools: list[Item]) -> None:
        for tool in tools:
            if tool.get("type", str) != "namespace":
                self._add_one(tool, None, [])
                continue
            about = [tool.get("description", str, "")]
            for index, member in enumerate(tool.children("tools")):
                self._add_one(member, _short_name(tool), [] if index else about)  # the first says it for all

    def named(self, choice: Item) -> dict[str, Any]:
        """The function that a `tool_choice` names."""
        if choice.get("type", str) not in ("function", "custom"):
            raise choice.unsupported("type", "name a function or a custom tool")
        name = _flat_name(choice)
        return {"type": "function", "name": name if name in self.functions else self._by_own_name.get(name, name)}

    def _add_one(self, tool: Item, namespace: str | None, notes: list[str]) -> None:
        kind = tool.get("type", str)
        if kind == "function":
            parameters = tool.get("parameters", dict, {}) or None
            if returned := tool.get("output_schema", dict, {}):
                notes = [*notes, f"The JSON schema of its result: {to_json(returned).decode()}"]
        elif kind == "custom":
            parameters, form = _CUSTOM_PARAMETERS, tool.child("format", {})
            notes = [*notes, f'Pass the whole text as the string "{CUSTOM_INPUT}".']
            if form.get("type", str, "text") == "grammar":
                notes += [f"It must match this {form.get('syntax', str)} grammar:", form.get("definition", str)]
        else:
            in_codex = ' (in Codex, set web_search = "disabled")' if kind.startswith("web_search") else ""
            raise tool.unsupported("type", f"send only function, custom and namespace tools{in_codex}")
        declared = DeclaredTool(_short_name(tool), namespace, kind == "custom")
        name = f"{namespace}__{declared.name}" if namespace else declared.name
        if self.declared.setdefault(name, declared) != declared:
            raise tool.error(f"and an earlier tool would both be called {name!r}: rename one")
        self.functions[name] = function_tool(tool, name, notes, parameters)
        self._by_own_name.setdefault(declared.name, name)


def _short_name(tool: Item) -> str:
    name = tool.get("name", str)
    if not 0 < len(name) <= _MAX_NAME_CHARS:
        raise tool.error(f"must have a name of 1 to {_MAX_NAME_CHARS} characters")
    return name


def _flat_name(call: Item) -> str:
    return "__".join(filter(None, (call.get("namespace", str, ""), call.get("name", str))))


def _add_item(history: History, tools: _Tools, item: Item) -> None:
    kind = item.get("type", str, "message")
    if kind == "message":
        if item.get("role", str) not in _ROLES:
            raise item.unsupported("role", f"use one of {', '.join(_ROLES)}")
        history.add_content(_ROLES[item.get("role", str)], [_part(each) for each in item.children("content")])
    elif kind == "reasoning":  # its encrypted_content is another model's, which only that model can read
        parts = item.children("content", []) or item.children("summary", [])
        history.add_reasoning("\n".join(part.get("text", str) for part in parts))
    elif kind == "function_call":
        history.add_call(item.get("call_id", str), _flat_name(item), item.get("arguments", str))
    elif kind == "custom_tool_call":
        history.add_call(item.get("call_id", str), _flat_name(item), {CUSTOM_INPUT: item.get("input", str)})
    elif kind in ("function_call_output", "custom_tool_call_output"):
        history.add_result(item.get("call_id", str, ""), [_part(each) for each in item.children("output")])
    elif kind == "additional_tools":
        tools.add(item.children("tools"))
    elif kind == "item_reference":
        raise item.unsupported("type", "send the item itself, as clients do with store: false")
    else:
        raise item.unsupported("type", "send messages, reasoning, and the calls and outputs of the client's own tools")


def _part(part: Item) -> Part:
    kind = part.get("type", str)
    if kind in ("input_text", "output_text", "text"):
        return part.get("text", str)
    if kind == "refusal":
        return part.get("refusal", str)
    if kind != "input_image":
        raise part.unsupported("type", "send text or images")
    if part.fields.get("file_id"):
        raise part.unsupported("file_id", "send the image as an image_url")
    return Image(part.get("image_url", str))
