"""How a chat reply is constrained and parsed, which follows from its tools, the server's parsers and its prompt."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tonnage.core.sizes import KIB
from tonnage.text.chat.messages import ChatInput, last_message_text
from tonnage.text.grammar.lark import marks_of, tool_rules
from tonnage.text.parsers.layout import ReplyLayout, Thinking
from tonnage.text.parsers.reasoning import CLOSE, OPEN, thinking_after_prompt, thinking_in_message
from tonnage.text.parsers.tool_formats import ToolFormat, tool_format
from tonnage.text.tokenizer.base import Tokenizer

_PARSER_BYTES = 3 * KIB


@dataclass(frozen=True)
class ToolChoice:
    """A request's `tool_choice`, resolved: the functions that its reply may call."""

    schemas: Mapping[str, Any] = field(default_factory=dict)  # their parameters, by name
    is_forced: bool = False  # the reply is calls, and nothing else
    several_calls: bool = True


@dataclass(frozen=True)
class ReplyPlan:
    """The settings of a reply's parser. It holds nothing of the request but the names of its tools."""

    thinking: Thinking = "over"
    call_format: ToolFormat | None = None
    names: frozenset[str] = frozenset()
    is_forced: bool = False
    several_calls: bool = True

    @property
    def is_plain(self) -> bool:
        """Whether the reply is content from end to end."""
        return self.thinking == "over" and self.call_format is None

    def parser_bytes(self, choices: int) -> int:
        if self.is_plain:
            return 0
        return choices * _PARSER_BYTES + sys.getsizeof(self.names) + sum(map(sys.getsizeof, self.names))


class ReplyPlanner:
    """Decides how a chat reply is constrained and parsed."""

    def __init__(self, tokenizer: Tokenizer, reasoning_parser: str | None) -> None:
        self._tokenizer, self._reasoning_parser = tokenizer, reasoning_parser

    def plan(
        self, chat: ChatInput, choice: ToolChoice, prompt: str | Sequence[int], is_structured: bool
    ) -> tuple[ReplyLayout, ReplyPlan]:
        """The engine's side of the reply, and the parser's."""
        call_format = tool_format(chat.tool_parser)
        has_calls = bool(choice.schemas) or (call_format.frames_content and chat.add_generation_prompt)
        rules = None
        if has_calls and (choice.is_forced or is_structured):
            mark = marks_of(self._tokenizer)
            rules = tool_rules(call_format, choice.schemas, choice.several_calls, not choice.is_forced, mark)
        thinking = self._thinking(chat, prompt)
        markers = (*(call_format.markers if has_calls else ()), *(() if thinking == "over" else (OPEN, CLOSE)))
        special_ids = self._tokenizer.special_ids_by_name
        marker_ids = frozenset(special_ids[marker] for marker in markers if marker in special_ids)
        plan = ReplyPlan(
            thinking,
            call_format if has_calls else None,
            frozenset(choice.schemas),
            choice.is_forced,
            choice.several_calls,
        )
        return ReplyLayout(thinking, marker_ids, rules), plan

    def _thinking(self, chat: ChatInput, prompt: str | Sequence[int]) -> Thinking:
        if self._reasoning_parser is None:
            return "over"
        if chat.continue_final_message:
            return thinking_in_message(last_message_text(chat.messages))
        return thinking_after_prompt(self._reasoning_parser, prompt, self._tokenizer)
