"""Splits a chat reply into events: reasoning, text, tool calls and its end. A whole reply is a stream of one piece.

This is the one parser. What it looks for comes from the plan's formats, which are data (`parsers/syntax.py`).
"""

from collections.abc import Sequence

from tonnage.text.parsers.calls import CallReader
from tonnage.text.parsers.events import Findings, FinishEvent, ReasoningEvent, ReplyEvent, TextEvent, ToolCallEvent
from tonnage.text.parsers.headers import Header, read_header
from tonnage.text.parsers.markers import FLAGS, is_marker
from tonnage.text.parsers.scanner import Held, Reading, Scanner, Sink, Trimmed
from tonnage.text.parsers.syntax import CallSyntax, Messages
from tonnage.text.parsers.writer import new_call_id
from tonnage.text.reply_plan import ReplyPlan


class ReplyParser:
    """The parser of one choice."""

    __slots__ = ("_fallback", "_found", "_plan", "_reading", "_scanner")

    def __init__(self, plan: ReplyPlan) -> None:
        self._plan, self._scanner, self._found = plan, Scanner(plan.token_markers), Findings()
        self._reading = _Reader(self._scanner, self._found, plan).read()
        self._fallback = Held() if plan.needs_content else None  # the reasoning, while the reply has nothing else

    def push(
        self, text: str, finish_reason: str | None = None, stop_reason: int | str | None = None
    ) -> list[ReplyEvent]:
        """The events that this piece of text adds. The last piece has a `finish_reason`."""
        plan, found, is_last = self._plan, self._found, finish_reason is not None
        self._scanner.feed(text, is_last, is_last and (finish_reason != "stop" or isinstance(stop_reason, str)))
        next(self._reading, None)
        events = found.take(is_last)
        self._fall_back(events, is_last)
        events = [event for event in events if self._is_wanted(event)]
        for event in events:
            if isinstance(event, ToolCallEvent) and event.name is not None and plan.call_format:
                event.id = new_call_id(plan.call_format, event.id or f"{event.name}:{event.index}")
        if finish_reason is not None:
            has_whole_calls = finish_reason == "stop" and 0 < found.whole_calls == found.calls
            events.append(FinishEvent("tool_calls" if has_whole_calls else finish_reason, stop_reason))
        return events

    def _fall_back(self, events: list[ReplyEvent], is_last: bool) -> None:
        """Ends a reply that needs content, and has neither that nor a call, with its reasoning."""
        for event in events:
            if not isinstance(event, ReasoningEvent):
                self._fallback = None
            elif self._fallback is not None:
                self._fallback.add(event.text)
        if is_last and self._fallback:
            events.append(TextEvent(self._fallback.take()))

    def _is_wanted(self, event: ReplyEvent) -> bool:
        if isinstance(event, ToolCallEvent):
            return self._plan.several_calls or event.index == 0
        # The only text of a forced reply is the markup of a call that was cut off before its arguments.
        return not (isinstance(event, TextEvent) and self._plan.is_forced)


class _Reader:
    """Reads one reply from its start to its end."""

    __slots__ = ("_calls", "_found", "_plan", "_scanner", "_syntaxes", "_thoughts")

    def __init__(self, scanner: Scanner, found: Findings, plan: ReplyPlan) -> None:
        self._scanner, self._found, self._plan = scanner, found, plan
        self._calls = CallReader(scanner, found, plan.names, plan.types)
        self._syntaxes = plan.call_format.syntaxes if plan.call_format and plan.names else ()
        self._thoughts = _Paragraphs(found.reasoning)

    def read(self) -> Reading[None]:
        plan = self._plan
        if plan.thinking != "over" and not plan.reasoning.tool_parser:
            yield from self._opening_reasoning()
        if plan.call_format and plan.call_format.messages:
            yield from self._messages(plan.call_format.messages)
            return
        if plan.call_format and (unmarked := [syntax for syntax in self._syntaxes if syntax.starts_reply]):
            self._found.content((yield from self._scanner.space()))
            yield from self._scanner.take(plan.call_format.prefix)
            yield from self._calls.read(unmarked, self._found.content)
        yield from self._answer()

    def _opening_reasoning(self) -> Reading[None]:
        """Leaves the scanner where the answer begins."""
        scanner, plan, form = self._scanner, self._plan, self._plan.reasoning
        space = yield from scanner.space()
        if (yield from scanner.take(form.open_marker)):
            yield from scanner.take(form.label)
        elif plan.thinking != "inside":
            may_lack_marker = form.label and not plan.has_grammar
            if not (may_lack_marker and (yield from scanner.take(form.label + "\n"))):
                self._found.content(space)
                return
        yield from self._reasoning()

    def _reasoning(self) -> Reading[None]:
        """From after the opening marker."""
        scanner, plan, form = self._scanner, self._plan, self._plan.reasoning
        # A grammar does not reach into the reasoning, so a call there would be unchecked.
        may_call = form.ends_at_call and not plan.has_grammar
        syntaxes = [syntax for syntax in self._syntaxes if may_call and not syntax.is_lapse]
        if form.stays_in_content:
            content = self._found.content
            content(form.open_marker)
            if (yield from self._text(content, (form.close_marker,), syntaxes, is_reasoning=True)):
                content(form.close_marker)
            return
        sink = Trimmed(self._thoughts.new())
        if (yield from self._text(sink, (form.close_marker,), syntaxes, is_reasoning=True)):
            yield from scanner.space()
            while not plan.has_grammar and (yield from scanner.take(form.close_marker)):
                yield from scanner.space()
        else:
            self._calls.overdue[form.close_marker] = None

    def _answer(self) -> Reading[None]:
        form = self._plan.reasoning
        reopens = form.reopens and not self._plan.has_grammar
        # Special tokens of the reasoning that come out of place are dropped, as other special tokens are.
        markers = tuple(marker for marker in form.markers if reopens or marker in self._plan.token_markers)
        while marker := (yield from self._text(self._found.content, markers, self._syntaxes)):
            if reopens and marker == form.open_marker:
                yield from self._scanner.take(form.label)
                yield from self._reasoning()

    def _text(
        self, sink: Sink, endings: tuple[str, ...], syntaxes: Sequence[CallSyntax], is_reasoning: bool = False
    ) -> Reading[str | None]:
        """Pass text on, and read the calls in it, up to one of `endings`, which is read and returned.

        Reasoning ends at its first call, which must be to a tool on offer.
        """
        scanner, calls = self._scanner, self._calls
        syntaxes = [syntax for syntax in syntaxes if syntax.trigger and not syntax.starts_reply]
        triggers = [syntax.trigger for syntax in syntaxes]
        while marker := (yield from scanner.before((*endings, *triggers, *calls.overdue), sink)):
            if marker not in triggers:
                scanner.read(len(marker))
                calls.overdue.pop(marker, None)
                if marker in endings:
                    return marker
            elif (yield from calls.read([each for each in syntaxes if each.trigger == marker], sink, is_reasoning)):
                if is_reasoning:
                    break
            elif (yield from scanner.at(marker)):
                sink(scanner.read(len(marker)))
        return None

    def _messages(self, messages: Messages) -> Reading[None]:
        scanner, plan = self._scanner, self._plan
        endings = (*messages.endings, messages.body, *filter(is_marker, messages.fields))
        content, in_header = _Paragraphs(self._found.content), plan.begins_in_header
        is_opened = plan.thinking == "inside" and bool(plan.reasoning.tool_parser)
        while (yield from scanner.peek()):
            header, is_whole = (yield from read_header(scanner, messages, plan.names)) if in_header else ({}, False)
            if is_whole and messages.trims_body:
                yield from scanner.space()
            sink, syntaxes = content.new(), self._syntaxes[:0]
            if name := self._function(header, messages):
                sink, syntaxes = Trimmed(sink), self._syntaxes
                if not syntaxes[0].trigger and (is_whole or (yield from scanner.peek()) == "{"):
                    yield from self._call_message(name, endings)
            elif _is_reasoning(header, messages) or (is_opened and not in_header):
                sink = Trimmed(self._thoughts.new())
            marker, in_header = (yield from self._text(sink, endings, syntaxes)), True
            if marker and marker not in messages.endings:  # the model left the ending out, and began the next header
                scanner.unread(scanner.spelled(marker))

    def _function(self, header: Header, messages: Messages) -> str | None:
        """The function that a message calls."""
        recipient, names = header.get("recipient", ""), self._plan.names
        name = recipient.removeprefix(messages.function_prefix)
        is_other = recipient in messages.content_recipients or recipient.split(".")[0] in messages.reasoning_recipients
        return name if names and name and (name in names or not is_other) else None

    def _call_message(self, name: str, endings: tuple[str, ...]) -> Reading[None]:
        """The body is the arguments. Those of a code interpreter are not JSON."""
        scanner, found = self._scanner, self._found
        found.begin_call(name)
        yield from scanner.space()
        if (yield from scanner.peek()) == "{":
            is_whole = yield from scanner.json(found.arguments, breaks_at=FLAGS)
        else:
            arguments = _Paragraphs(found.arguments)
            is_whole = bool((yield from scanner.before(endings, Trimmed(arguments.new())))) or not scanner.is_cut
            if is_whole and not arguments.has_text:
                found.arguments("{}")
        if is_whole:
            found.end_call()


def _is_reasoning(header: Header, messages: Messages) -> bool:
    is_for_itself = header.get("recipient", "").split(".")[0] in messages.reasoning_recipients
    return is_for_itself or header.get("channel", "") == messages.reasoning_channel


class _Paragraphs:
    """Joins several stretches of text, with a newline between them."""

    __slots__ = ("_is_new", "_sink", "has_text")

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._is_new = self.has_text = False

    def new(self) -> Sink:
        self._is_new = True
        return self._add

    def _add(self, text: str) -> None:
        self._sink("\n" + text if self._is_new and self.has_text else text)
        self._is_new, self.has_text = False, True
