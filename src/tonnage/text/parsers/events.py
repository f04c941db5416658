"""The events of a chat reply, in the order that the model wrote them. Each protocol writes them in its own shapes."""

from dataclasses import dataclass
from typing import Literal

from tonnage.text.parsers.markers import unflagged
from tonnage.text.parsers.scanner import Held


@dataclass(slots=True)
class TextEvent:
    """More of the reply's content."""

    text: str


@dataclass(slots=True)
class ReasoningEvent:
    """More of the model's reasoning."""

    text: str


@dataclass(slots=True)
class ToolCallEvent:
    """The start of a call, which has an id and a name, or more of its arguments. No other event comes between them."""

    index: int
    arguments: str
    name: str | None = None
    id: str | None = None


@dataclass(slots=True)
class FinishEvent:
    """The end of a choice."""

    reason: str  # the engine's, or "tool_calls"
    stop_reason: int | str | None = None


ReplyEvent = TextEvent | ReasoningEvent | ToolCallEvent | FinishEvent


class Findings:
    """The buffer in which a parser collects events. White space that only stands around calls is no content."""

    __slots__ = ("_begun", "_pieces", "_space", "calls", "whole_calls")

    def __init__(self) -> None:
        self.calls = 0
        self.whole_calls = 0
        self._pieces: list[tuple[Literal["text", "reasoning"] | int, Held]] = []  # a number is a call's index
        self._begun: dict[int, tuple[str, str | None]] = {}  # the names and ids of calls, since the last `take`
        self._space = Held()

    def reasoning(self, text: str) -> None:
        if text:
            self._add("reasoning", text)

    def content(self, text: str) -> None:
        solid = text.rstrip()
        if solid:
            self._add("text", self._space.take() + solid)
        if len(solid) < len(text):
            self._space.add(text[len(solid) :])

    def begin_call(self, name: str, call_id: str | None = None) -> None:
        self._begun[self.calls] = (name, call_id)
        self._add(self.calls, "")
        self.calls += 1

    def arguments(self, text: str) -> None:
        if text:
            self._add(self.calls - 1, text)

    def end_call(self) -> None:
        self.whole_calls += 1

    def take(self, is_last: bool) -> list[ReplyEvent]:
        """What has been found since the last call, with neighbours of one kind joined."""
        if is_last and self._space and not self.calls:
            self._add("text", self._space.take())
        pieces, self._pieces = self._pieces, []
        events: list[ReplyEvent] = []
        for kind, held in pieces:
            text = unflagged(held.take())
            if isinstance(kind, int):
                events.append(ToolCallEvent(kind, text, *self._begun.pop(kind, ())))
            else:
                events.append(TextEvent(text) if kind == "text" else ReasoningEvent(text))
        return events

    def _add(self, kind: Literal["text", "reasoning"] | int, text: str) -> None:
        if not self._pieces or self._pieces[-1][0] != kind:
            self._pieces.append((kind, Held()))
        self._pieces[-1][1].add(text)
