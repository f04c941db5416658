"""Reads tool calls of any syntax.

Text counts as a call once its name is known and its arguments have begun. What breaks off before that stays text.
"""

import re
from collections.abc import Collection, Mapping, Sequence

from tonnage.text.parsers.events import Findings
from tonnage.text.parsers.json_calls import read_json_call
from tonnage.text.parsers.literals import LiteralReader
from tonnage.text.parsers.markers import is_marker
from tonnage.text.parsers.markup import Callee, read_markup
from tonnage.text.parsers.scanner import Reading, Scanner, Sink
from tonnage.text.parsers.syntax import CallSyntax, JsonCall, JsonObject, Markup, Tags, words
from tonnage.text.parsers.tags import TagReader
from tonnage.text.parsers.value_types import ParameterTypes

# Text that turned out to be no call is read again, for a call inside it. The limit keeps the time linear.
_MAX_REREAD_CHARS = 1024
_SEPARATORS = re.compile(r"[\s,;]*")
_EXTRA_BRACES = re.compile(r"[\s}]*")


class CallReader:
    """The reader of one reply's calls."""

    __slots__ = ("_found", "_names", "_scanner", "_types", "overdue")

    def __init__(
        self, scanner: Scanner, found: Findings, names: Collection[str], types: Mapping[str, ParameterTypes]
    ) -> None:
        self._scanner, self._found, self._names, self._types = scanner, found, names, types
        self.overdue: dict[str, None] = {}  # closing markers that did not come in their place, and may come later

    def read(self, syntaxes: Sequence[CallSyntax], text: Sink, only_offered: bool = False) -> Reading[bool]:
        """Returns whether calls began here. If not, the scanner is where it was, or has given `text` what it read."""
        for syntax in syntaxes:
            self._scanner.keep()
            if (yield from read_markup(self._scanner, syntax.begin)) and (yield from self._call(syntax, only_offered)):
                yield from self._further_calls(syntax)
                return True
            if not self._go_back(text):
                break
        return False

    def _further_calls(self, syntax: CallSyntax) -> Reading[None]:
        scanner = self._scanner
        while True:
            yield from self._closing(syntax.tail)
            scanner.keep()
            yield from scanner.run(_SEPARATORS)
            if not (yield from self._call(syntax, only_offered=False)):
                break
        self._go_back(self._found.content)
        yield from self._closing(syntax.end)

    def _go_back(self, text: Sink) -> bool:
        kept = self._scanner.kept()
        if len(kept) > _MAX_REREAD_CHARS:
            text(kept)
            return False
        self._scanner.unread(kept)
        return True

    def _call(self, syntax: CallSyntax, only_offered: bool) -> Reading[bool]:
        """Returns whether there was a call, which ends the scanner's `keep`."""
        scanner, found, arguments = self._scanner, self._found, syntax.arguments
        is_unmarked_name = syntax.starts_reply and not isinstance(arguments, JsonCall)
        callee = Callee(self._names, only_offered or syntax.is_lapse or is_unmarked_name)
        if not (yield from read_markup(scanner, syntax.head, callee)):
            return False
        if isinstance(arguments, JsonCall):
            return (yield from read_json_call(scanner, found, callee, not syntax.starts_reply))
        if isinstance(arguments, JsonObject):
            yield from scanner.space()
            if (yield from scanner.peek()) != "{":
                return False
            reading = scanner.json(found.arguments)
        else:
            reader: TagReader | LiteralReader
            if isinstance(arguments, Tags):
                reader = TagReader(scanner, found, syntax, arguments)
            else:
                reader = LiteralReader(scanner, found, syntax, arguments)
            if not (yield from reader.begins()):
                return False
            reading = reader.read(self._types.get(callee.name, ParameterTypes()))
        scanner.forget()
        found.begin_call(callee.name, callee.number)
        if (yield from reading):
            found.end_call()
        return True

    def _closing(self, markup: Markup) -> Reading[None]:
        """Read as much of it as is there."""
        scanner = self._scanner
        for word in words(markup):
            scanner.keep()
            yield from scanner.run(_EXTRA_BRACES)
            if (yield from scanner.take(word)) or scanner.take_cut(word):
                scanner.forget()
                continue
            scanner.unread(scanner.kept())
            if is_marker(word):
                self.overdue[word] = None
