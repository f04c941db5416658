"""From a chat request and the server's parsers to how its reply is constrained, and how it is read."""

import secrets
import string
import sys
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tonnage.core.errors import InputError
from tonnage.core.reply_layout import ReplyLayout, Thinking
from tonnage.core.sizes import KIB
from tonnage.server.options import ServerOptions
from tonnage.server.protocol import ChatRequest
from tonnage.text.lark import marks_of, tool_rules
from tonnage.text.messages import normalize_messages
from tonnage.text.reasoning import CLOSE, OPEN, thinking_after_prompt, thinking_in_message
from tonnage.text.reply_parser import ReplyParser
from tonnage.text.tokenizer import Tokenizer
from tonnage.text.tool_formats import TOOL_FORMATS, Llama3Json, Mistral, ToolFormat

_MAX_NAME_CHARS = 256
_PARSER_BYTES = 3 * KIB


@dataclass(frozen=True)
class ReplyReading:
    """It holds nothing of the request's body but the names of its tools."""

    thinking: Thinking
    form: ToolFormat | None
    names: frozenset[str]
    several_calls: bool
    shows_reasoning: bool

    def new_parser(self) -> ReplyParser:
        return ReplyParser(self.thinking, self.form, self.names)

    def new_call_id(self) -> str:
        if isinstance(self.form, Mistral):  # its templates refuse any other kind
            return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        return f"chatcmpl-tool-{uuid.uuid4().hex}"

    def held_bytes(self, choices: int) -> int:
        return choices * _PARSER_BYTES + sys.getsizeof(self.names) + sum(map(sys.getsizeof, self.names))


class ToolUse:
    def __init__(self, options: ServerOptions, reasoning_parser: str | None, tokenizer: Tokenizer) -> None:
        self._allows_auto = options.enable_auto_tool_choice
        self._form = form = TOOL_FORMATS.get(options.tool_call_parser or "")
        self._reasoning_parser = reasoning_parser
        self._tokenizer = tokenizer
        self._mark = marks_of(tokenizer)
        self._special_ids = tokenizer.special_ids_by_name
        stop_id = tokenizer.token_id(form.stop_marker) if form and form.stop_marker else None
        self.stop_token_ids = [] if stop_id is None else [stop_id]

    def plan(
        self, body: ChatRequest, prompt: str | Sequence[int], is_structured: bool
    ) -> tuple[ReplyLayout, ReplyReading | None]:
        """There is no reading for a reply that is content from end to end."""
        schemas, is_forced = self._offered(body)
        several = body.parallel_tool_calls and not isinstance(body.tool_choice, dict)
        form = self._form
        if is_forced:
            form = form or Llama3Json()  # bare JSON, which any model can be made to write
        elif not (schemas or (form and form.frames_content and body.add_generation_prompt)):
            form = None
        rules = None
        if form and (is_forced or is_structured):
            rules = tool_rules(form, schemas, several, not is_forced, self._mark)
        thinking = self._thinking(body, prompt)
        markers = (*(form.markers if form else ()), *(() if thinking == "over" else (OPEN, CLOSE)))
        marker_ids = frozenset(self._special_ids[marker] for marker in markers if marker in self._special_ids)
        reading = ReplyReading(thinking, form, frozenset(schemas), several, body.include_reasoning)
        return ReplyLayout(thinking, marker_ids, rules), reading if markers else None

    def _offered(self, body: ChatRequest) -> tuple[dict[str, Any], bool]:
        """The parameters of the functions that may be called, by name, and whether one must be."""
        choice = body.tool_choice or "auto"
        if choice == "none" or (choice == "auto" and not body.tools):
            return {}, False
        if not body.tools:
            raise InputError("tool_choice needs tools: list the functions that may be called", "tool_choice")
        functions = [_function(tool, f"tools[{index}]", "tools") for index, tool in enumerate(body.tools)]
        schemas = {function["name"]: function.get("parameters") for function in functions}
        if choice == "auto" and not self._allows_auto:
            raise InputError(
                'tool_choice "auto" needs a server started with --enable-auto-tool-choice and --tool-call-parser; '
                '"required", "none" and a named function work without them',
                "tool_choice",
            )
        if isinstance(choice, str):
            return schemas, choice == "required"
        if (name := _function(choice, "tool_choice", "tool_choice")["name"]) not in schemas:
            raise InputError(f"tool_choice names {name!r}, which is not among the tools", "tool_choice")
        return {name: schemas[name]}, True

    def _thinking(self, body: ChatRequest, prompt: str | Sequence[int]) -> Thinking:
        if self._reasoning_parser is None:
            return "over"
        if body.continue_final_message:
            return thinking_in_message(normalize_messages(body.messages[-1:], "string", "dropped")[0]["content"])
        return thinking_after_prompt(self._reasoning_parser, prompt, self._tokenizer)


def _function(tool: dict[str, Any], place: str, param: str) -> dict[str, Any]:
    function = tool.get("function")
    if tool.get("type", "function") != "function" or not isinstance(function, dict):
        raise InputError(f'{place} must look like {{"type": "function", "function": {{"name": ...}}}}', param)
    if not isinstance(name := function.get("name"), str) or not 0 < len(name) <= _MAX_NAME_CHARS:
        raise InputError(f"{place}.function.name must be a string of 1 to {_MAX_NAME_CHARS} characters", param)
    if not isinstance(function.get("parameters"), dict | None):
        raise InputError(f"{place}.function.parameters must be a JSON schema, in braces", param)
    return function
