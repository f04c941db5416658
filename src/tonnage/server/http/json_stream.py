"""JSON written in small pieces. Logprobs are ten times larger as text than in the engine, and a hundred as dicts."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pydantic_core import to_json

from tonnage.core.sizes import KIB

PIECE_BYTES = 4 * KIB
_SLICE_CHARS = 1024


class Rows(NamedTuple):
    """An array of small values, each made only when its turn comes."""

    values: Iterable[object]


def json_pieces(value: object, before: bytes = b"", after: bytes = b"") -> Iterator[bytes]:
    """Dicts, lists and iterators may hold `Rows` and strings of any length. Only the last piece is under the size."""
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
    elif isinstance(value, str) and len(value) > _SLICE_CHARS:
        yield b'"'
        for start in range(0, len(value), _SLICE_CHARS):
            yield to_json(value[start : start + _SLICE_CHARS])[1:-1]
        yield b'"'
    else:
        yield to_json(value)
