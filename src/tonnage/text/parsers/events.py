"""The events of a chat reply, in the order that the model wrote them. Each protocol writes them in its own shapes."""

import itertools
from dataclasses import dataclass
from typing import Literal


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
    """The start of a call, which has an id and a name, or more of its arguments."""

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

    __slots__ = ("_names", "_pieces", "_space", "calls", "has_arguments", "whole_calls")

    def __init__(self) -> None:
        self.calls = 0
        self.whole_calls = 0
        self.has_arguments = False  # the latest call
        self._pieces: list[tuple[Literal["text", "reasoning"] | int, str]] = []  # a number is a call's index
        self._names: dict[int, str] = {}  # of the calls that began since the last `take`
        self._space = ""

    def reasoning(self, text: str) -> None:
        self._pieces.append(("reasoning", text))

    def content(self, text: str) -> None:
        solid = text.rstrip()
        if solid:
            self._pieces.append(("text", self._space + solid))
            self._space = ""
        self._space += text[len(solid) :]

    def begin_call(self, name: str) -> None:
        self._names[self.calls] = name
        self._pieces.append((self.calls, ""))
        self.calls += 1
        self.has_arguments = False

    def arguments(self, text: str) -> None:
        if text:
            self.has_arguments = True
            self._pieces.append((self.calls - 1, text))

    def end_call(self) -> None:
        self.whole_calls += 1

    def take(self, is_last: bool) -> list[ReplyEvent]:
        """What has been found since the last call, with neighbours of one kind joined."""
        pieces, self._pieces = self._pieces, []
        if is_last and self._space and not self.calls:
            pieces.append(("text", self._space))
        events: list[ReplyEvent] = []
        for kind, run in itertools.groupby(pieces, key=lambda piece: piece[0]):
            text = "".join(text for _, text in run)
            if isinstance(kind, int):
                events.append(ToolCallEvent(kind, text, self._names.pop(kind, None)))
            else:
                events.append(TextEvent(text) if kind == "text" else ReasoningEvent(text))
        return events
