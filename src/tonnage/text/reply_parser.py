"""Splits a chat reply into reasoning, content and tool calls. A whole reply is a stream of one piece."""

from collections.abc import Collection

from tonnage.core.reply_layout import Thinking
from tonnage.text.reasoning import read_reasoning
from tonnage.text.reply_parts import Findings, ReplyParts
from tonnage.text.scanner import Reading, Scanner
from tonnage.text.tool_formats import ToolFormat


class ReplyParser:
    __slots__ = ("_found", "_reading", "_scanner")

    def __init__(self, thinking: Thinking, tools: ToolFormat | None, names: Collection[str]) -> None:
        self._scanner, self._found = Scanner(), Findings()
        self._reading = _read(self._scanner, self._found, thinking, tools, names)

    def push(self, text: str, is_last: bool) -> ReplyParts:
        self._scanner.feed(text, is_last)
        next(self._reading, None)
        return self._found.take(is_last)

    @property
    def has_whole_calls(self) -> bool:
        """There are calls, and none broke off."""
        return 0 < self._found.whole_calls == self._found.calls


def _read(
    scanner: Scanner, found: Findings, thinking: Thinking, tools: ToolFormat | None, names: Collection[str]
) -> Reading[None]:
    yield from read_reasoning(scanner, thinking, found.reasoning, found.content)
    if tools is None:
        yield from scanner.until((), found.content)
    else:
        yield from tools.read(scanner, found, names)
