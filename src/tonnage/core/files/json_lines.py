"""Reads a JSON Lines file as editors save it, a line at a time and in bounded memory."""

import hashlib
import io
import json
from collections.abc import Iterator
from typing import IO, NamedTuple

from tonnage.core.errors import InputError
from tonnage.core.sizes import KIB

_PIECE_CHARS = 64 * KIB
_BLANK = " \t\n\u00a0\ufeff"  # files that were joined have a byte-order mark on later lines too


class Line(NamedTuple):
    """A line that is not blank, without the space around it."""

    number: int  # as an editor counts
    data: bytes  # UTF-8, unless the file has other bytes there; only the beginning of a line that is too long
    is_whole: bool
    digest: bytes  # of all of it, whatever the file's encoding and line ends


def read_lines(file: IO[bytes], name: str, max_bytes: int) -> Iterator[Line]:
    """The lines from the beginning of a file that can seek. The file is left open."""
    file.seek(0)
    encoding = json.detect_encoding(file.read(4))
    with open(file.fileno(), encoding=encoding, errors="surrogateescape", closefd=False) as text:
        text.seek(0)
        number = 0
        try:
            while piece := text.readline(_PIECE_CHARS):
                number += 1
                if (line := _rest_of_line(text, piece, number, max_bytes)).data:
                    yield line
        except UnicodeError:
            raise InputError(f"{name} is not valid {encoding.upper()} text: save it as UTF-8") from None
        except OSError as error:
            raise InputError(f"cannot read {name}: {error.strerror}") from None


def _rest_of_line(text: io.TextIOBase, piece: str, number: int, max_bytes: int) -> Line:
    digest, kept, size_bytes = hashlib.sha256(), [], 0
    while piece:
        following = "" if piece.endswith("\n") else text.readline(_PIECE_CHARS)
        piece = piece if size_bytes else piece.lstrip(_BLANK)
        data = (piece if following else piece.rstrip(_BLANK)).encode(errors="surrogateescape")
        digest.update(data)
        if size_bytes <= max_bytes:
            kept.append(data)
        size_bytes += len(data)
        piece = following
    return Line(number, b"".join(kept), size_bytes <= max_bytes, digest.digest())
