"""Reads a text that arrives in pieces, with the same result wherever it is cut.

A parser is a generator over a `Scanner`. It yields when it needs more text, and so reads as if it had all of it.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from tonnage.text.stop_strings import start_of_partial

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_IN_STRING = re.compile(r'["\\]')
_IN_CONTAINER = re.compile(r'["{}\[\]]')


class Scanner:
    """A cursor over streamed text. Its reading methods are generators, which yield when they need more."""

    __slots__ = ("_kept", "_position", "_text", "ended")

    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self._position = 0
        self._kept: list[str] | None = None

    def feed(self, text: str, is_last: bool) -> None:
        self._text, self._position = self._text[self._position :] + text, 0
        self.ended = is_last

    def keep(self, before: str = "") -> None:
        """Remember what is read from here on, in case it turns out to be ordinary text."""
        self._kept = [before]

    def kept(self) -> str:
        """What has been read since `keep`, which ends here."""
        kept, self._kept = self._kept, None
        return "".join(kept or ())

    def forget(self) -> None:
        """End the `keep`: what has been read was no ordinary text."""
        self._kept = None

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._position == len(self._text) and not self.ended:
            yield
        return self._text[self._position : self._position + 1]

    def take(self, literal: str) -> Reading[bool]:
        while not self._text.startswith(literal, self._position):
            if self.ended or not literal.startswith(self._text[self._position : self._position + len(literal)]):
                return False
            yield
        self._read(self._position + len(literal))
        return True

    def space(self) -> Reading[str]:
        pieces = []
        while (yield from self.peek()).isspace():
            pieces.append(self._read(self._position + 1))
        return "".join(pieces)

    def take_after_space(self, literal: str) -> Reading[bool]:
        yield from self.space()
        return (yield from self.take(literal))

    def word(self, character: re.Pattern[str]) -> Reading[str]:
        pieces = []
        while character.fullmatch((yield from self.peek())):
            pieces.append(self._read(self._position + 1))
        return "".join(pieces)

    def until(self, markers: Sequence[str], sink: Sink) -> Reading[str | None]:
        """Pass text on up to the first marker, which is read and returned. No marker may lie inside another."""
        while True:
            starts = ((self._text.find(marker, self._position), marker) for marker in markers)
            if found := min((each for each in starts if each[0] >= 0), default=None):
                sink(self._read(found[0]))
                self._read(self._position + len(found[1]))
                return found[1]
            partials = (start_of_partial(self._text, marker, self._position) for marker in markers if not self.ended)
            sink(self._read(min(partials, default=len(self._text))))
            if self.ended:
                return None
            yield

    def json(self, sink: Sink) -> Reading[bool]:
        """Pass on the object, array or string that begins here. Returns whether it was closed; it is not checked."""
        depth, in_string = 0, False
        while (yield from self.peek()):
            match = (_IN_STRING if in_string else _IN_CONTAINER).search(self._text, self._position)
            sink(self._read(match.end() if match else len(self._text)))
            if match is None:
                continue
            if match[0] == "\\":
                if (yield from self.peek()):
                    sink(self._read(self._position + 1))
            elif match[0] == '"':
                in_string = not in_string
            else:
                depth += 1 if match[0] in "{[" else -1
            if not (depth or in_string):
                return True
        return False

    def _read(self, stop: int) -> str:
        text, self._position = self._text[self._position : stop], stop
        if self._kept is not None:
            self._kept.append(text)
        return text


class Trimmed:
    """A sink that passes text on without the white space at its two ends."""

    __slots__ = ("_has_begun", "_held", "_sink")

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._has_begun = False
        self._held = ""

    def __call__(self, text: str) -> None:
        text = self._held + text if self._has_begun else text.lstrip()
        solid = text.rstrip()
        self._held = text[len(solid) :]
        if solid:
            self._has_begun = True
            self._sink(solid)
