"""Reads arguments that are written in tags, and passes them on as a JSON object."""

from tonnage.text.parsers.events import Findings
from tonnage.text.parsers.literals import python_as_json
from tonnage.text.parsers.markup import PLAIN_NAME, read_markup
from tonnage.text.parsers.scanner import Held, Reading, Scanner, Sink, Trimmed
from tonnage.text.parsers.syntax import CallSyntax, Tags, words
from tonnage.text.parsers.value_types import ParameterTypes, TypedValue, escaped


def value_endings(syntax: CallSyntax, tags: Tags) -> tuple[str, ...]:
    """The texts at which a value may end. A grammar keeps them out of its strings."""
    if not tags.may_omit_closing:
        return (tags.closing,)
    return tags.closing, "\n" + next(words(tags.before_key)), "\n" + next(words(syntax.tail))


class TagReader:
    """The reader of one call's arguments."""

    def __init__(self, scanner: Scanner, found: Findings, syntax: CallSyntax, tags: Tags) -> None:
        self._scanner, self._found, self._syntax, self._tags = scanner, found, syntax, tags
        self._opening = next(words(tags.before_key))
        self._call_endings = tuple(words((*syntax.tail, *syntax.end)))
        # A model may leave out the end of a call, so the start of the next ends it too.
        self._call_starts = tuple(word for word in words(syntax.head) if word.startswith("<"))
        self._unseen: set[str] = set()
        self._stray = Held()  # text between the tags

    def begins(self) -> Reading[bool]:
        """Whether an argument comes next, or the end of a call that has none."""
        yield from self._scanner.space()
        for word in (self._opening, *words(self._syntax.tail)):
            if (yield from self._scanner.at(word)):
                return True
        return False

    def read(self, types: ParameterTypes) -> Reading[bool]:
        """Returns whether the object was closed. Text between the tags is content, which follows the whole call."""
        is_closed = yield from self._read_arguments(types)
        self._found.content(self._stray.take())
        return is_closed

    def _read_arguments(self, types: ParameterTypes) -> Reading[bool]:
        scanner, found, tags, stray = self._scanner, self._found, self._tags, self._stray.add
        self._unseen, comma = set(types.listed), ""
        found.arguments("{")
        markers = (self._opening, *self._call_endings, *self._call_starts)
        while (marker := (yield from scanner.before(markers, Trimmed(stray), drops_cut=True))) == self._opening:
            key = yield from self._read_key(comma)
            if key is None:
                continue
            self._unseen.discard(key)
            found.arguments(f'{comma}"{escaped(key)}": ')
            comma = ", "
            value = TypedValue(types.of(key), found.arguments)
            yield from scanner.take(tags.padding)
            if "string" not in types.of(key) and (yield from scanner.peek()) in ("[", "{"):
                yield from scanner.json(value, breaks_at="\n")  # whose strings may hold any marker
            if not (yield from self._read_value(value)):
                value.cut()
                return False
            value.close(python_as_json)
        if marker is None and scanner.is_cut:
            return False
        found.arguments("}")
        return True

    def _read_key(self, comma: str) -> Reading[str | None]:
        """None if the reply ends in the tag, or if the tag is malformed, which makes it content."""
        scanner, tags, key = self._scanner, self._tags, Held()
        scanner.keep()
        if (yield from read_markup(scanner, tags.before_key)):
            yield from scanner.before((next(words(tags.after_key)), "\n"), key.add, drops_cut=True)
            if (yield from scanner.peek()) != "\n" and (yield from read_markup(scanner, tags.after_key)):
                scanner.forget()
                return key.take().strip()
        kept = scanner.kept()
        if scanner.is_cut and not (yield from scanner.peek()):
            self._found.arguments(f'{comma}"{escaped(key.take())}')
        else:
            self._stray.add(kept)
        return None

    def _read_value(self, value: Sink) -> Reading[bool]:
        """Returns whether the value ended before the reply did. A marker that is not followed by markup is text."""
        scanner, tags = self._scanner, self._tags
        closings = (tags.padding + tags.closing, tags.closing)
        markers = tuple(dict.fromkeys([*closings, *value_endings(self._syntax, tags)]))
        while marker := (yield from scanner.before(markers, value)):
            scanner.keep()
            if marker in closings:
                scanner.read(len(marker))
                if (yield from self._markup_follows()):
                    scanner.forget()
                    return True
            elif (yield from self._closing_was_omitted()):
                scanner.unread(scanner.kept())
                return True
            scanner.unread(scanner.kept())
            value(scanner.read(len(marker)))
        return False

    def _markup_follows(self) -> Reading[bool]:
        scanner = self._scanner
        yield from scanner.space()
        for word in (self._opening, *self._call_endings):
            if (yield from scanner.at(word)):
                return True
        return any(scanner.take_cut(word) for word in (self._opening, *self._call_endings))

    def _closing_was_omitted(self) -> Reading[bool]:
        """Whether the tag of a parameter that is still to come is next, or the whole end of the call."""
        scanner = self._scanner
        if (yield from read_markup(scanner, self._tags.before_key)):
            return (yield from scanner.run(PLAIN_NAME)) in self._unseen
        return (yield from read_markup(scanner, self._syntax.tail))
