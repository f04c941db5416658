"""Splits a chat reply into events: reasoning, text, tool calls and its end. A whole reply is a stream of one piece."""

from tonnage.text.parsers.events import Findings, FinishEvent, ReplyEvent, TextEvent, ToolCallEvent
from tonnage.text.parsers.reasoning import read_reasoning
from tonnage.text.parsers.scanner import Reading, Scanner
from tonnage.text.reply_plan import ReplyPlan


class ReplyParser:
    """The parser of one choice."""

    __slots__ = ("_found", "_plan", "_reading", "_scanner")

    def __init__(self, plan: ReplyPlan) -> None:
        self._plan, self._scanner, self._found = plan, Scanner(), Findings()
        self._reading = _read(self._scanner, self._found, plan)

    def push(
        self, text: str, finish_reason: str | None = None, stop_reason: int | str | None = None
    ) -> list[ReplyEvent]:
        """The events that this piece of text adds. The last piece has a `finish_reason`."""
        plan, found, is_last = self._plan, self._found, finish_reason is not None
        self._scanner.feed(text, is_last)
        next(self._reading, None)
        events = [event for event in found.take(is_last) if self._is_wanted(event)]
        for event in events:
            if isinstance(event, ToolCallEvent) and event.name is not None and plan.call_format:
                event.id = plan.call_format.new_call_id()
        if finish_reason is not None:
            has_whole_calls = finish_reason == "stop" and 0 < found.whole_calls == found.calls
            events.append(FinishEvent("tool_calls" if has_whole_calls else finish_reason, stop_reason))
        return events

    def _is_wanted(self, event: ReplyEvent) -> bool:
        if isinstance(event, ToolCallEvent):
            return self._plan.several_calls or event.index == 0
        # The only text of a forced reply is the markup of a call that was cut off before its arguments.
        return not (isinstance(event, TextEvent) and self._plan.is_forced)


def _read(scanner: Scanner, found: Findings, plan: ReplyPlan) -> Reading[None]:
    yield from read_reasoning(scanner, plan.thinking, found.reasoning, found.content)
    if plan.call_format is None:
        yield from scanner.until((), found.content)
    else:
        yield from plan.call_format.read(scanner, found, plan.names)
