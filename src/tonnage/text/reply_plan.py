"""How a chat reply is constrained and parsed, which follows from its tools, the server's parsers and its prompt."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tonnage.core.errors import InputError
from tonnage.core.sequences import ReasoningMarks
from tonnage.core.sizes import KIB
from tonnage.text.chat.messages import ChatInput, last_message_text
from tonnage.text.grammar.lark import marks_of, tool_rules
from tonnage.text.parsers.layout import ReplyLayout
from tonnage.text.parsers.markers import flagged
from tonnage.text.parsers.reasoning import (
    REASONING_FORMATS,
    THINK,
    prompt_tail,
    thinking_after_prompt,
    thinking_in_message,
)
from tonnage.text.parsers.syntax import Literals, ReasoningFormat, Tags, Thinking, ToolFormat, words
from tonnage.text.parsers.tool_formats import tool_format
from tonnage.text.parsers.value_types import ParameterTypes, parameter_types
from tonnage.text.tokenizer.base import Tokenizer

_PARSER_BYTES = 6 * KIB  # its generators, in the middle of a call. What it holds back is part of the output's text


@dataclass(frozen=True)
class ToolChoice:
    """A request's `tool_choice`, resolved: the functions that its reply may call."""

    schemas: Mapping[str, Any] = field(default_factory=dict)  # their parameters, by name
    is_forced: bool = False  # the reply is calls, and nothing else
    several_calls: bool = True


@dataclass(frozen=True)
class ReplyPlan:
    """The settings of a reply's parser. Of the request it holds only the names of tools and parameters."""

    thinking: Thinking = "over"
    call_format: ToolFormat | None = None
    names: frozenset[str] = frozenset()
    is_forced: bool = False
    several_calls: bool = True
    reasoning: ReasoningFormat = THINK
    types: Mapping[str, ParameterTypes] = field(default_factory=dict)  # by name, if the format's values need them
    token_markers: frozenset[str] = frozenset()  # the markers that are special tokens, which the text has flagged
    has_grammar: bool = False
    begins_in_header: bool = True  # in a format of messages
    marks: ReasoningMarks | None = None  # if its reasoning's tokens can be counted
    needs_content: bool = False  # a reply that is all reasoning ends with that text again, as content

    @property
    def is_plain(self) -> bool:
        """Whether the reply is content from end to end."""
        return self.thinking == "over" and self.call_format is None and not self.reasoning.reopens

    def parser_bytes(self, choices: int) -> int:
        if self.is_plain:
            return 0
        listings = [each.listed for each in self.types.values()]
        shared_bytes = sum(map(_bytes_of_names, [self.names, *listings])) + sys.getsizeof(self.types)
        seen_bytes = 4 * max(map(sys.getsizeof, listings), default=0)  # a set of the keys that a call has yet to give
        return choices * (_PARSER_BYTES + seen_bytes) + shared_bytes


class ReplyPlanner:
    """Decides how a chat reply is constrained and parsed."""

    def __init__(self, tokenizer: Tokenizer, reasoning_parser: str | None) -> None:
        self._tokenizer = tokenizer
        self._reasoning = REASONING_FORMATS[reasoning_parser] if reasoning_parser else None

    def plan(
        self, chat: ChatInput, choice: ToolChoice, prompt: str | Sequence[int], is_structured: bool
    ) -> tuple[ReplyLayout, ReplyPlan]:
        """The engine's side of the reply, and the parser's."""
        form, reasoning = tool_format(chat.tool_parser), self._reasoning or THINK
        thinking = self._thinking(chat, prompt)
        begins_in_header = chat.add_generation_prompt and not (reasoning.tool_parser and thinking == "inside")
        is_read = bool(choice.schemas) or bool(form.messages and (begins_in_header or reasoning.tool_parser))
        has_grammar, rules = choice.is_forced or is_structured, None
        if has_grammar and is_read and (chat.add_generation_prompt or not form.messages):
            mark = marks_of(self._tokenizer)
            rules = tool_rules(form, choice.schemas, choice.several_calls, not choice.is_forced, mark)
        elif choice.is_forced:
            raise InputError("this model's calls begin a message, so they need add_generation_prompt", "tool_choice")
        markers = [*(form.markers if is_read else ()), *(reasoning.markers if thinking != "over" else ())]
        tokens = self._tokens([*markers, *(reasoning.markers if reasoning.reopens else ())])
        may_call = choice.schemas and reasoning.ends_at_call and not has_grammar
        marks = self._marks(thinking, form if may_call else None, has_grammar)
        needs_types = any(isinstance(syntax.arguments, Tags | Literals) for syntax in form.syntaxes)
        plan = ReplyPlan(
            thinking,
            form if is_read else None,
            frozenset(choice.schemas),
            choice.is_forced,
            choice.several_calls,
            reasoning,
            types={name: parameter_types(schema) for name, schema in choice.schemas.items() if needs_types},
            token_markers=frozenset(tokens),
            has_grammar=has_grammar,
            begins_in_header=begins_in_header,
            marks=marks if self._tokenizer.token_id(reasoning.close_marker) is not None else None,
            needs_content=bool(reasoning.fallback_variable) and chat.variables.get(reasoning.fallback_variable) is True,
        )
        return ReplyLayout(thinking, frozenset(tokens.values()), rules, reasoning, marks), plan

    def layout(self, prompt: Sequence[int], is_structured: bool) -> ReplyLayout:
        """For a prompt whose reply goes to no parser."""
        reasoning, rules = self._reasoning, None
        if reasoning is None:
            return ReplyLayout()
        thinking = thinking_after_prompt(reasoning, prompt_tail(prompt, self._tokenizer))
        if reasoning.tool_parser and thinking != "over" and is_structured:
            rules = tool_rules(tool_format(reasoning.tool_parser), {}, False, True, marks_of(self._tokenizer))
        return ReplyLayout(thinking, frozenset(), rules, reasoning, self._marks(thinking, None, is_structured))

    def _thinking(self, chat: ChatInput, prompt: str | Sequence[int]) -> Thinking:
        if self._reasoning is None:
            return "over"
        if chat.continue_final_message:
            return thinking_in_message(self._reasoning, last_message_text(chat.messages))
        return thinking_after_prompt(self._reasoning, prompt_tail(prompt, self._tokenizer))

    def _marks(self, thinking: Thinking, calls: ToolFormat | None, has_grammar: bool) -> ReasoningMarks | None:
        """`calls` is the format of those that end the reasoning."""
        if (reasoning := self._reasoning) is None:
            return None
        syntaxes = [each for each in (calls.syntaxes if calls else ()) if not (each.is_lapse or each.starts_reply)]
        starts = [each.start for each in syntaxes if each.trigger]
        tokens = self._tokens([*reasoning.markers, *(calls.markers if calls else ())])

        def spelled(markup: Iterable[str]) -> str:
            return "".join(flagged(word) if word in tokens else word for word in markup)

        endings = (spelled([reasoning.close_marker]), *map(spelled, starts))
        reopens = reasoning.reopens and not has_grammar
        return ReasoningMarks(thinking, spelled(words(reasoning.opening)), endings, reopens, frozenset(tokens.values()))

    def _tokens(self, markers: Iterable[str]) -> dict[str, int]:
        special_ids = self._tokenizer.special_ids_by_name
        return {marker: special_ids[marker] for marker in markers if marker in special_ids}


def _bytes_of_names(names: Iterable[str]) -> int:
    return sys.getsizeof(names) + sum(map(sys.getsizeof, names))
