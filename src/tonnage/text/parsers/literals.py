"""Reads arguments that are written as literals, such as Python's or Gemma's, and passes them on as a JSON object."""

import re

from tonnage.text.parsers.events import Findings, ToolCallEvent
from tonnage.text.parsers.scanner import Held, Reading, Scanner, Sink, finished
from tonnage.text.parsers.syntax import CallSyntax, Literals, words
from tonnage.text.parsers.value_types import STRING, ParameterTypes, TypedValue, Types, escaped, scalar_json

_CLOSINGS = {"{": "}", "[": "]", "(": ")"}
_QUOTES = ('"""', "'''", '"', "'")
_BETWEEN = re.compile(r"[\s,]*")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f", "\n": "", **{char: char for char in "\\'\"/"}}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


_PYTHON = Literals("(", ")", "=", ", ")


def python_as_json(text: str) -> str | None:
    """A list or a dict as Python prints it, which is how some templates write them. None if it is not one."""
    scanner, found = Scanner(), Findings()
    scanner.feed(f"v={text})", is_last=True)
    found.begin_call("")
    reader = LiteralReader(scanner, found, CallSyntax((), _PYTHON), _PYTHON)
    is_whole = finished(reader.read(ParameterTypes())) and not finished(scanner.peek())
    [call, *others] = found.take(is_last=True)
    if others or not is_whole or not isinstance(call, ToolCallEvent):
        return None
    return call.arguments.removeprefix('{"v": ').removesuffix("}")


class LiteralReader:
    """The reader of one call's arguments. It keeps the open brackets in a stack, so any depth will do."""

    def __init__(self, scanner: Scanner, found: Findings, syntax: CallSyntax, literals: Literals) -> None:
        self._scanner, self._found, self._literals = scanner, found, literals
        self._call_endings = tuple(word for word in words((*syntax.tail, *syntax.end)) if len(word) > 1)
        self._open = bytearray(literals.closing.encode())  # the closing brackets that are due

    def begins(self) -> Reading[bool]:
        return self._scanner.take_after_space(self._literals.opening)

    def read(self, types: ParameterTypes) -> Reading[bool]:
        """Returns whether the object was closed. What follows a mistake in it is left unread."""
        scanner, out, comma = self._scanner, self._found.arguments, ""
        out("{")
        while self._open:
            yield from scanner.run(_BETWEEN)
            char, is_argument = (yield from scanner.peek()), len(self._open) == 1
            in_object = is_argument or self._open[-1] == ord("}")
            if not char:
                return False
            if char in ("}", "]", ")") or (yield from self._call_ends()):  # that closes what the model left open
                if self._open.pop() == ord(char):
                    scanner.read(1)
                out("}" if in_object else "]")
                comma = ", "
                continue
            wanted = None
            if in_object:
                key = yield from self._read_key(self._literals.assign if is_argument else ":", comma)
                if key is None:
                    return False
                out(f'{comma}"{key}": ')
                wanted = types.listed.get(key) if is_argument else None
                yield from scanner.space()
            else:
                out(comma)
            char, comma = (yield from scanner.peek()), ", "
            if char in _CLOSINGS and not (char == "(" and self._literals.raw_quote):
                self._open += _CLOSINGS[scanner.read(1)].encode()
                out("{" if char == "{" else "[")
                comma = ""
            elif not (yield from self._read_scalar(wanted)):
                return False
        return True

    def _call_ends(self) -> Reading[bool]:
        for word in self._call_endings:
            if (yield from self._scanner.at(word)):
                return True
        return False

    def _read_key(self, assign: str, comma: str) -> Reading[str | None]:
        """As it stands in a JSON string. None if the reply ends in it, or if it is no key, and then it is content."""
        scanner, key, raw_quote = self._scanner, Held(), self._literals.raw_quote
        scanner.keep()
        if raw_quote and (yield from scanner.take(raw_quote)):
            yield from scanner.until((raw_quote,), key.add)
            text = escaped(key.take())
        elif quote := (yield from self._take_quote()):
            yield from self._read_string(quote, key.add)
            text = key.take()
        else:
            endings = (assign, self._literals.closing, *self._call_endings, *(() if raw_quote else (",",)))
            yield from scanner.before(endings, key.add)
            text = escaped(key.take().strip())
        if (yield from scanner.take_after_space(assign)):
            scanner.forget()
            return text
        kept = scanner.kept()
        if scanner.is_cut and not (yield from scanner.peek()):
            self._found.arguments(f'{comma}"{text}')
        else:
            self._found.content(kept)
        return None

    def _read_scalar(self, wanted: Types | None) -> Reading[bool]:
        """Returns whether it ended before the reply did. `wanted` are the schema's types, for an argument."""
        scanner, out, raw_quote = self._scanner, self._found.arguments, self._literals.raw_quote
        if raw_quote and (yield from scanner.take(raw_quote)):
            value = TypedValue(wanted if wanted and "string" not in wanted else STRING, out)
            if is_closed := bool((yield from scanner.until((raw_quote,), value))):
                value.close()
            else:
                value.cut()
            return is_closed
        if quote := (yield from self._take_quote()):
            out('"')
            if is_closed := (yield from self._read_string(quote, out)):
                out('"')
            return is_closed
        held = Held()
        endings = dict.fromkeys((",", "}", "]", chr(self._open[-1]), *self._call_endings))
        is_closed = bool((yield from scanner.before(tuple(endings), held.add)))
        word = held.take().strip()
        kind, written = scalar_json(word) or ("string", "")
        is_string = kind == "string" or (wanted == STRING and kind != "null")
        out(word if not is_closed else f'"{escaped(word)}"' if is_string else written)
        return is_closed

    def _take_quote(self) -> Reading[str | None]:
        for quote in _QUOTES:
            if (yield from self._scanner.take(quote)):
                return quote
        return None

    def _read_string(self, quote: str, sink: Sink) -> Reading[bool]:
        """Pass on its text as it stands in a JSON string. Returns whether it was closed.

        Some templates escape nothing, so a quote ends the string only if punctuation follows it.
        """
        scanner = self._scanner
        while marker := (yield from scanner.until((quote, "\\"), lambda text: sink(escaped(text)))):
            if marker == "\\":
                sink((yield from self._read_escape()))
                continue
            space = yield from scanner.space()
            if (yield from scanner.peek()) in ("", ",", ":", "=", "}", "]", ")") or (yield from self._call_ends()):
                return True
            sink(escaped(quote + space))
        return False

    def _read_escape(self) -> Reading[str]:
        """After the backslash. As in Python, one that begins no escape stands for itself."""
        scanner = self._scanner
        letter = yield from scanner.peek()
        if letter in _ESCAPES:
            return escaped(_ESCAPES[scanner.read(1)])
        if letter not in _HEX_DIGITS:
            return escaped("\\")
        text = scanner.read(1)
        while len(text) <= _HEX_DIGITS[letter] and re.fullmatch("[0-9a-fA-F]", (yield from scanner.peek())):
            text += scanner.read(1)
        if len(text) <= _HEX_DIGITS[letter] or (code := int(text[1:], 16)) > 0x10FFFF:
            return escaped("\\" + text)
        return f"\\u{code:04x}" if 0xD800 <= code <= 0xDFFF else escaped(chr(code))
