"""`thinking_token_budget`: the tokens that close a model's reasoning, from its parser or from --reasoning-config."""

import re
from collections.abc import Mapping, Sequence

from tonnage.core.errors import InputError
from tonnage.core.sequences import ReasoningMarks, ThinkingBudget
from tonnage.text.parsers.markup import write_markup
from tonnage.text.parsers.reasoning import REASONING_FORMATS, prompt_tail, thinking_after_prompt
from tonnage.text.parsers.syntax import ReasoningFormat
from tonnage.text.parsers.tool_formats import TOOL_FORMATS
from tonnage.text.tokenizer.base import Tokenizer

_MARKER = re.compile(r"(<[^<>]+>|\[[^\[\]]+\])")
_LAST_MARKER = re.compile(_MARKER.pattern + r"\s*$")


class BudgetPlanner:
    """Makes a request's ThinkingBudget."""

    def __init__(self, tokenizer: Tokenizer, reasoning_parser: str | None, config: Mapping[str, str]) -> None:
        self._tokenizer, self._has_parser = tokenizer, reasoning_parser is not None
        start, end = config.get("reasoning_start_str", ""), config.get("reasoning_end_str", "")
        self._form: ReasoningFormat | None = None
        if reasoning_parser:
            self._form = REASONING_FORMATS[reasoning_parser]
            _check_against(self._form, start, end)
        elif start and end:  # the end may be a sentence, and then the marker that the model writes by itself
            marker = _LAST_MARKER.search(end)
            self._form = ReasoningFormat((start,), (marker[1] if marker else end,))
        elif start or end:
            raise _bad_config("needs both reasoning_start_str and reasoning_end_str, or --reasoning-parser")
        self._end = end

    def budget(
        self, tokens: int, marks: ReasoningMarks | None, prompt: Sequence[int], has_grammar: bool
    ) -> ThinkingBudget | None:
        """`marks` are the parser's. None if the reply has no reasoning to close."""
        if (form := self._form) is None or not self._tokenizer.vocab_size:
            fix = "a tokenizer, and --reasoning-parser or --reasoning-config to say how reasoning is marked"
            raise InputError(f"thinking_token_budget needs {fix}", "thinking_token_budget")
        if not (self._has_parser or has_grammar):  # with no parser, a grammar leaves no room for reasoning
            state = thinking_after_prompt(form, prompt_tail(prompt, self._tokenizer))
            opening, closing = ("".join(write_markup(markup).split()) for markup in (form.opening, form.closing))
            marks = ReasoningMarks(state, opening, (closing,), False, frozenset())
        if marks is None or (marks.state == "over" and not marks.reopens):
            return None
        closing = write_markup(form.closing)
        end = self._end or closing
        if has_grammar:  # it says what may follow the closing marker
            end = end[: end.index(form.close_marker)] + closing
        messages = TOOL_FORMATS[form.tool_parser].messages if form.tool_parser else None
        last_end = closing + write_markup(messages.content_header) if messages else closing
        return ThinkingBudget(marks, tokens, self._encode(end), self._encode(last_end))

    def _encode(self, text: str) -> list[int]:
        """Not every tokenizer finds its special tokens in a text: Mistral's does not."""
        special, tokens = self._tokenizer.special_ids_by_name, list[int]()
        for piece in filter(None, _MARKER.split(text)):
            tokens += [special[piece]] if piece in special else self._tokenizer.encode(piece, add_special_tokens=False)
        return tokens


def _check_against(form: ReasoningFormat, start: str, end: str) -> None:
    opening = write_markup(form.opening).strip()
    if start and start.strip() not in (opening, opening + form.label):
        raise _bad_config(f"has the reasoning_start_str {start!r}, but the reasoning parser's is {opening!r}")
    if end and form.close_marker not in end:
        raise _bad_config(f"has a reasoning_end_str without {form.close_marker!r}, at which the reasoning ends")


def _bad_config(fault: str) -> InputError:
    return InputError(f"--reasoning-config {fault}", "reasoning_config")
