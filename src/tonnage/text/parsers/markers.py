"""Markers that are special tokens, told apart from the same characters written as ordinary text.

In a reply that goes to a parser, the first character of such a token is replaced by a lone surrogate, which no token
decodes to. So a model that quotes `<|end|>` from a user's message ends nothing. The text keeps its length, and with it
the offsets of stop strings.
"""

import re

_FIRST_FLAG = 0xDC00
FLAGS = "\udc00-\udc7f"  # for a character class
_FLAG = re.compile(f"[{FLAGS}]")
_MARKER = re.compile(r"<.+>|\[.+\]")


def is_marker(word: str) -> bool:
    """Whether a vocabulary might have this word of a format as a special token."""
    return bool(_MARKER.fullmatch(word))


def flagged(marker: str) -> str:
    return chr(_FIRST_FLAG + ord(marker[0])) + marker[1:]


def unflagged(text: str) -> str:
    return text if text.isascii() else _FLAG.sub(lambda flag: chr(ord(flag[0]) - _FIRST_FLAG), text)
