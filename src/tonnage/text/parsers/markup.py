"""Reads and writes the markup of `syntax.py`."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from tonnage.text.parsers.markers import FLAGS
from tonnage.text.parsers.scanner import Reading, Scanner
from tonnage.text.parsers.syntax import Markup, Maybe, Slot, words

PLAIN_NAME = re.compile(r"[\w.:/-]*")
_ANY_NAME = re.compile(rf'[^<>"{{}}()\[\]\n{FLAGS}]*')


@dataclass(slots=True)
class Callee:
    """What the head of a call has said so far."""

    names: Collection[str]  # of the tools on offer
    must_be_offered: bool = False
    name: str = ""
    number: str | None = None  # the `name:0` of a format that numbers its calls

    def accepts(self, name: str) -> bool:
        """A tool that is not on offer is passed on too, if its name looks like one."""
        return name in self.names or not (self.must_be_offered or not name or not PLAIN_NAME.fullmatch(name))


def read_markup(scanner: Scanner, markup: Markup, callee: Callee | None = None) -> Reading[bool]:
    """Returns whether it is all there. White space is read before each word, and not after the last."""
    for piece in markup:
        if isinstance(piece, Slot):
            assert callee
            is_there = yield from _read_slot(scanner, piece, callee)
        elif isinstance(piece, Maybe):
            first, is_there = next(words(piece.pieces), ""), True
            if first:
                yield from scanner.space()
                if (yield from scanner.at(first)):
                    is_there = yield from read_markup(scanner, piece.pieces, callee)
        else:
            is_there = True
            for word in piece.split():
                if not (yield from scanner.take_after_space(word)):
                    scanner.take_cut(word)
                    return False
        if not is_there:
            return False
    return True


def write_markup(markup: Markup, name: str = "", index: int = 0) -> str:
    pieces = []
    for piece in markup:
        if isinstance(piece, Maybe):
            pieces.append(write_markup(piece.pieces, name, index) if piece.is_usual else "")
        elif isinstance(piece, Slot):
            pieces.append(f"{name}:{index}" if piece is Slot.NUMBERED_NAME else name)
        else:
            pieces.append(piece)
    return "".join(pieces)


def _read_slot(scanner: Scanner, slot: Slot, callee: Callee) -> Reading[bool]:
    yield from scanner.space()
    text = (yield from scanner.run(_ANY_NAME)).rstrip()
    if slot is Slot.ID:
        return True
    callee.name = text
    if slot is Slot.NUMBERED_NAME:
        name, _, number = text.rpartition(":")
        if name and number.isdecimal():
            callee.name, callee.number = name, text
    return callee.accepts(callee.name)
