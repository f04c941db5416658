"""Reads the header of a message, in the formats whose replies are series of messages."""

from collections.abc import Collection

from tonnage.text.parsers.markup import PLAIN_NAME
from tonnage.text.parsers.scanner import Reading, Scanner
from tonnage.text.parsers.syntax import HeaderField, Messages

Header = dict[HeaderField, str]


def read_header(scanner: Scanner, messages: Messages, names: Collection[str]) -> Reading[tuple[Header, bool]]:
    """Its fields, in any order, and whether it ended as it should. If not, the body begins after the last field."""
    header: Header = {}
    while True:
        scanner.keep()
        yield from scanner.space()
        if (yield from scanner.take(messages.body)):
            scanner.forget()
            return header, True
        if word := (yield from _field_word(scanner, messages)):
            scanner.read(len(word))
            scanner.forget()
            yield from scanner.space()
            field = messages.fields[word]
            header[field] = yield from _channel(scanner, messages) if field == "channel" else scanner.run(PLAIN_NAME)
            continue
        value = yield from scanner.run(PLAIN_NAME)
        yield from scanner.space()
        if value and ((yield from scanner.at(messages.body)) or (yield from _field_word(scanner, messages))):
            scanner.forget()
            header[messages.bare_field] = value
            continue
        is_cut_header = scanner.is_cut and _may_go_on(value, header, messages, names)
        is_cut_header = is_cut_header and any(map(scanner.take_cut, (messages.body, *messages.fields)))
        kept = scanner.kept()
        if not is_cut_header:
            scanner.unread(kept.lstrip() if header else kept)
        return header, False


def _channel(scanner: Scanner, messages: Messages) -> Reading[str]:
    """An unknown word is left unread, since it may be the start of the body."""
    for channel in messages.channels:
        if (yield from scanner.take(channel)):
            return channel
    return next(filter(scanner.take_cut, messages.channels), "")


def _field_word(scanner: Scanner, messages: Messages) -> Reading[str | None]:
    for word in messages.fields:
        if (yield from scanner.at(word)):
            return word
    return None


def _may_go_on(value: str, header: Header, messages: Messages, names: Collection[str]) -> bool:
    """Whether a word at which the reply was cut off could be part of a header."""
    expected = [*messages.fields, *messages.content_recipients, *names, "json" if header else ""]
    return any(word.startswith(value) for word in expected)
