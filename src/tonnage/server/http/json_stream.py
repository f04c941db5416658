"""JSON written in small pieces. Logprobs are ten times larger as text than in the engine, and a hundred as dicts."""

import codecs
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from pydantic_core import to_json

from tonnage.core.sizes import KIB

PIECE_BYTES = 4 * KIB
_SLICE_CHARS = 1024


class Rows(NamedTuple):
    """An array of small values, each made only when its turn comes."""

    values: Iterable[object]


class Encoded(NamedTuple):
    """A value that is JSON already."""

    data: bytes


def json_pieces(value: object, before: bytes = b"", after: bytes = b"") -> Iterator[bytes]:
    """Only the last piece is under the size.

    Dicts, lists and iterators may hold `Rows`, `Encoded` values, and text of any length, as `str` or as UTF-8 in a
    `bytearray`.
    """
    piece = bytearray(before)
    for fragment in _fragments(value):
        if len(piece) >= PIECE_BYTES:
            full, piece = bytes(piece), bytearray()
            yield full
        piece += fragment
    yield bytes(piece + after)


def _fragments(value: object) -> Iterator[bytes]:
    if isinstance(value, dict):
        yield b"{"
        for index, (name, item) in enumerate(value.items()):
            yield (b"," if index else b"") + to_json(name) + b":"
            yield from _fragments(item)
        yield b"}"
    elif isinstance(value, Rows):
        yield b"["
        for index, row in enumerate(map(to_json, value.values)):
            yield b"," + row if index else row
        yield b"]"
    elif isinstance(value, list | Iterator):
        yield b"["
        for index, item in enumerate(value):
            yield b"," if index else b""
            yield from _fragments(item)
        yield b"]"
    elif isinstance(value, Encoded):
        yield from _slices(value.data)
    elif isinstance(value, bytearray):
        yield from _text_fragments(codecs.iterdecode(_slices(value), "utf-8"))
    elif isinstance(value, str) and len(value) > _SLICE_CHARS:
        yield from _text_fragments(_slices(value))
    else:
        yield to_json(value)


def _text_fragments(slices: Iterable[str]) -> Iterator[bytes]:
    yield b'"'
    for text in slices:
        yield to_json(text)[1:-1]
    yield b'"'


def _slices(whole: Any) -> Iterator[Any]:
    return (whole[start : start + _SLICE_CHARS] for start in range(0, len(whole), _SLICE_CHARS))
