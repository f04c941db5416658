"""Reads a call that is one JSON object, with the function's name and its arguments."""

import json
from collections.abc import Collection

from tonnage.text.parsers.events import Findings
from tonnage.text.parsers.markup import PLAIN_NAME, Callee
from tonnage.text.parsers.scanner import Held, Reading, Scanner

_ARGUMENT_KEYS = ("arguments", "parameters")
_OTHER_KEYS = ("id", "type")


def read_json_call(scanner: Scanner, found: Findings, callee: Callee, is_marked: bool) -> Reading[bool]:
    """Returns whether there was a call, which ends the scanner's `keep`.

    Unless a marker sets calls apart from other JSON, an object with a name alone must name a tool on offer.
    """
    if not (yield from scanner.take_after_space("{")):
        return False
    name = arguments = None
    while (key := (yield from _read_key(scanner))) in ("name", *_ARGUMENT_KEYS, *_OTHER_KEYS):
        if key in _ARGUMENT_KEYS and name and (yield from scanner.peek()) == "{":
            scanner.forget()
            found.begin_call(name)
            if (yield from scanner.json(found.arguments)):
                found.end_call()
                yield from _read_rest(scanner)
            return True
        if (value := (yield from _read_value(scanner))) is None:
            return False
        if key == "name":
            name = _unquoted(value)
            if callee.must_be_offered and name not in callee.names:
                return False
        elif key in _ARGUMENT_KEYS:  # before the name, or null, or written as a string
            arguments = value if value[0] in "{[" else _unquoted(value) or "{}"
        if (yield from scanner.take_after_space("}")):
            if not name or not _is_call(name, arguments, callee.names, is_marked):
                return False
            scanner.forget()
            found.begin_call(name)
            found.arguments(arguments or "{}")
            found.end_call()
            return True
        if not (yield from scanner.take(",")):
            break
    return False


def _is_call(name: str, arguments: str | None, names: Collection[str], is_marked: bool) -> bool:
    return is_marked or arguments is not None or name in names


def _read_rest(scanner: Scanner) -> Reading[None]:
    """The keys after the arguments, such as an id, and the closing brace."""
    while (yield from scanner.take_after_space(",")) and (yield from _read_key(scanner)):
        yield from _read_value(scanner)
    yield from scanner.take("}")


def _read_key(scanner: Scanner) -> Reading[str | None]:
    """Leaves the scanner at the key's value."""
    yield from scanner.space()
    if (yield from scanner.peek()) != '"':
        return None
    key = _unquoted((yield from _read_value(scanner)))
    if not (yield from scanner.take_after_space(":")):
        return None
    yield from scanner.space()
    return key


def _read_value(scanner: Scanner) -> Reading[str | None]:
    """As it is written."""
    if (yield from scanner.peek()) not in ('"', "{", "["):
        return (yield from scanner.run(PLAIN_NAME)) or None
    held = Held()
    return held.take() if (yield from scanner.json(held.add)) else None


def _unquoted(value: str | None) -> str | None:
    if not value or value[0] != '"':
        return None
    try:
        return str(json.loads(value)).encode().decode()  # which refuses half a surrogate pair
    except ValueError:
        return None
