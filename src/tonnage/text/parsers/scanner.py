"""Reads a text that arrives in pieces, with the same result wherever it is cut.

A parser is a generator over a `Scanner`. It yields when it needs more text, and so reads as if it had all of it.
"""

import functools
import re
from collections.abc import Callable, Collection, Generator
from typing import TypeVar

from tonnage.text.parsers.markers import FLAGS, flagged
from tonnage.text.stop_strings import start_of_partial

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class Held:
    """Text that is held back. It is kept as UTF-8, so it fits in what a request leases for its output's text."""

    __slots__ = ("_data",)

    def __init__(self) -> None:
        self._data = bytearray()

    def __len__(self) -> int:
        return len(self._data)

    def add(self, text: str) -> None:
        self._data += text.encode(errors="surrogatepass")

    def take(self) -> str:
        if not self._data:
            return ""
        data, self._data = self._data, bytearray()
        return data.decode(errors="surrogatepass")


class Scanner:
    """A cursor over streamed text. Its reading methods are generators, which yield when they need more."""

    __slots__ = ("_kept", "_position", "_text", "_tokens", "ended", "is_cut")

    def __init__(self, tokens: Collection[str] = frozenset()) -> None:
        """`tokens` are the markers that count only as special tokens, which the text has flagged."""
        self.ended = False
        self.is_cut = False  # the text has ended, and not by the model's choice
        self._tokens = frozenset(tokens)
        self._text = ""
        self._position = 0
        self._kept: Held | None = None

    def feed(self, text: str, is_last: bool, is_cut: bool = False) -> None:
        self._text, self._position = self._text[self._position :] + text, 0
        self.ended, self.is_cut = is_last, is_cut

    def keep(self) -> None:
        """Remember what is read from here on, in case it turns out to be ordinary text."""
        self._kept = Held()

    def kept(self) -> str:
        """What has been read since `keep`, which ends here."""
        kept, self._kept = self._kept, None
        return kept.take() if kept else ""

    def forget(self) -> None:
        """End the `keep`: what has been read was no ordinary text."""
        self._kept = None

    def unread(self, text: str) -> None:
        """Go back before the text that was read last."""
        if len(text) <= self._position:
            self._position -= len(text)
        else:
            self._text, self._position = text + self._text[self._position :], 0

    def spelled(self, literal: str) -> str:
        """As it stands in the text."""
        return _spelled(literal, self._tokens)

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._position == len(self._text) and not self.ended:
            yield
        return self._text[self._position : self._position + 1]

    def read(self, count: int) -> str:
        """For characters that are known to be there."""
        return self._read(self._position + count)

    def at(self, literal: str) -> Reading[bool]:
        literal = self.spelled(literal)
        while not self._text.startswith(literal, self._position):
            if self.ended or not literal.startswith(self._text[self._position : self._position + len(literal)]):
                return False
            yield
        return True

    def take(self, literal: str) -> Reading[bool]:
        if is_there := (yield from self.at(literal)):
            self.read(len(literal))
        return is_there

    def take_cut(self, literal: str) -> bool:
        """After `take` has failed: whether the text ends before or inside the literal. If so, it is all read."""
        rest = self._text[self._position : self._position + len(literal)]
        if is_cut := self.ended and len(rest) < len(literal) and self.spelled(literal).startswith(rest):
            self.read(len(rest))
        return is_cut

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """The longest match of a pattern like `[a-z]*`."""
        held = Held()
        while True:
            match = characters.match(self._text, self._position)
            assert match
            text = self._read(match.end())
            if self._position < len(self._text) or self.ended:
                return held.take() + text
            held.add(text)
            yield

    def space(self) -> Reading[str]:
        return self.run(_SPACE)

    def take_after_space(self, literal: str) -> Reading[bool]:
        yield from self.space()
        return (yield from self.take(literal))

    def before(self, markers: tuple[str, ...], sink: Sink, *, drops_cut: bool = False) -> Reading[str | None]:
        """Pass text on up to the first marker, which is returned and not read. No marker may begin another.

        With `drops_cut`, an end of the text that may be the start of a marker is not passed on.
        """
        pattern, by_spelling = _finder(markers, self._tokens)
        while True:
            text, start = self._text, self._position
            match = pattern.search(text, start)
            stop = match.start() if match else len(text)
            if not self.ended or (drops_cut and not match):
                stop = min([stop, *(start_of_partial(text, spelling, start) for spelling in by_spelling)])
            if stop > start:
                sink(self._read(stop))
            if match and stop == match.start():
                return by_spelling[match[0]]
            if self.ended:
                self._read(len(text))
                return None
            yield

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str | None]:
        """The same, but the marker is read."""
        if marker := (yield from self.before(markers, sink)):
            self.read(len(marker))
        return marker

    def json(self, sink: Sink, *, breaks_at: str = "") -> Reading[bool]:
        """Pass on the object, array or string that begins here. Returns whether it was closed; it is not checked.

        It breaks off at a marker outside its strings, and anywhere at the class of characters `breaks_at`.
        """
        depth, in_string = 0, False
        inside, outside = re.compile(rf'["\\{breaks_at}]'), re.compile(rf'["{{}}\[\]<{FLAGS}{breaks_at}]')
        while (yield from self.peek()):
            match = (inside if in_string else outside).search(self._text, self._position)
            if match and match[0] not in '"\\{}[]':
                sink(self._read(match.start()))
                return False
            sink(self._read(match.end() if match else len(self._text)))
            if match is None:
                continue
            if match[0] == "\\":
                if (yield from self.peek()) in ('"', "\\"):
                    sink(self.read(1))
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
            self._kept.add(text)
        return text


class Trimmed:
    """A sink that passes text on without the white space at its two ends."""

    __slots__ = ("_has_begun", "_sink", "_space")

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._has_begun = False
        self._space = Held()

    def __call__(self, text: str) -> None:
        text = text if self._has_begun else text.lstrip()
        solid = text.rstrip()
        if solid:
            self._has_begun = True
            self._sink(self._space.take() + solid)
        if len(solid) < len(text):
            self._space.add(text[len(solid) :])


def finished(reading: Reading[T]) -> T:
    """The result of a reading from a scanner that has all of its text."""
    try:
        next(reading)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("the reading waits for more text")


def _spelled(literal: str, tokens: frozenset[str]) -> str:
    """A literal holds at most one marker, with only white space beside it."""
    marker = literal.strip()
    return literal.replace(marker, flagged(marker)) if marker in tokens else literal


@functools.lru_cache(256)
def _finder(markers: tuple[str, ...], tokens: frozenset[str]) -> tuple[re.Pattern[str], dict[str, str]]:
    by_spelling = {_spelled(marker, tokens): marker for marker in markers}
    return re.compile("|".join(map(re.escape, by_spelling)) or r"\A(?!)"), by_spelling
