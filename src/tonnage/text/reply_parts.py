"""What parsers find in a reply: reasoning, content and tool calls."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class CallPart:
    index: int
    name: str | None  # None when it goes on with a call of an earlier piece
    arguments: list[str] = field(default_factory=list)


@dataclass(slots=True)
class ReplyParts:
    """What one piece of text added."""

    reasoning: list[str] = field(default_factory=list)
    content: list[str] = field(default_factory=list)
    calls: list[CallPart] = field(default_factory=list)


class Findings:
    """Where a parser puts what it reads. White space that only stands around calls is no content."""

    __slots__ = ("_new", "_space", "calls", "has_arguments", "whole_calls")

    def __init__(self) -> None:
        self.calls = 0
        self.whole_calls = 0
        self.has_arguments = False  # the latest call
        self._new = ReplyParts()
        self._space = ""

    def reasoning(self, text: str) -> None:
        self._new.reasoning.append(text)

    def content(self, text: str) -> None:
        solid = text.rstrip()
        if solid:
            self._new.content.append(self._space + solid)
            self._space = ""
        self._space += text[len(solid) :]

    def begin_call(self, name: str) -> None:
        self._new.calls.append(CallPart(self.calls, name))
        self.calls += 1
        self.has_arguments = False

    def arguments(self, text: str) -> None:
        if text:
            self.has_arguments = True
            if not self._new.calls:
                self._new.calls.append(CallPart(self.calls - 1, None))
            self._new.calls[-1].arguments.append(text)

    def end_call(self) -> None:
        self.whole_calls += 1

    def take(self, is_last: bool) -> ReplyParts:
        new, self._new = self._new, ReplyParts()
        if is_last and not self.calls:
            new.content.append(self._space)
        return new
