"""Measuring and encoding a text in small pieces: at one go, it would take up to 300 times its size in memory."""

import itertools
import re
from array import array
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from tonnage.text.tokenizer.base import Tokenizer, utf8_bytes

# Peak memory of `tokenizers` 0.23, measured on prose, digits, punctuation, spaces and CJK: 86 bytes for each byte of
# prose, 106 for spaces (64 to a token), and 298 for digits (a token and a word each). These figures cover them all.
_SCRATCH_PER_BYTE = 110
_SCRATCH_PER_TOKEN = 200

PIECE_CHARS = 4096
PIECE_SCRATCH_BYTES = 4 * PIECE_CHARS * (_SCRATCH_PER_BYTE + 20)  # four-byte characters share a word's overhead

_ERROR_PER_CUT = 4  # tokens that a cut in the middle of a word may add
_EXACT_CHARS = 2**18  # about a third of a second's counting; past that, the length of a refused text is estimated

_WORD_END = re.compile(r"(?<=\w)[^\w']")
_CUT_CONTEXT_CHARS = 128  # looked at on each side of a cut; longer than any added token
_CUT_TRIES = 4


class TextSize(NamedTuple):
    """The size of a text, or of the part of it that was measured."""

    chars: int  # how much of the text was measured
    utf8_bytes: int
    tokens: int
    fewest_tokens: int  # that the measured part could have if it were encoded whole

    @property
    def scratch_bytes(self) -> int:
        """What encoding the measured part at one go takes."""
        return _SCRATCH_PER_BYTE * self.utf8_bytes + _SCRATCH_PER_TOKEN * self.tokens


def measure(tokenizer: Tokenizer, text: str, enough_tokens: int, *, from_end: bool = False) -> TextSize:
    """Count from one end until the text runs out or has surely more than `enough_tokens`."""
    size = TextSize(0, 0, 0, 0)
    for piece in _pieces(text, from_end):
        tokens = len(tokenizer.encode(piece, add_special_tokens=False))
        size = TextSize(
            size.chars + len(piece),
            size.utf8_bytes + utf8_bytes(piece),
            size.tokens + tokens,
            size.fewest_tokens + max(0, tokens - _ERROR_PER_CUT),
        )
        if size.fewest_tokens > enough_tokens:
            break
    return size


def estimate_tokens(tokenizer: Tokenizer, text: str, head: TextSize) -> tuple[int, bool]:
    """The length of a text whose start has been measured, for the message that refuses it; and if all was counted."""
    sample = text[head.chars : head.chars + _EXACT_CHARS]
    tokens = head.tokens + measure(tokenizer, sample, 4 * _EXACT_CHARS).tokens
    counted_chars = head.chars + len(sample)
    return tokens * len(text) // counted_chars, counted_chars == len(text)


def encode_in_pieces(
    tokenizer: Tokenizer,
    text: str,
    add_special_tokens: bool,
    make_room: Callable[[int], AbstractContextManager[object]],
) -> "array[int]":
    """The tokens of `Tokenizer.encode`. A long stretch with no safe cut is encoded whole, inside `make_room(bytes)`."""
    before, after = tokenizer.framing if add_special_tokens else ([], [])
    tokens = array("i", before)
    for start, stop in itertools.pairwise([0, *_safe_cuts(tokenizer, text), len(text)]):
        # The lead-in absorbs whatever the tokenizer does at the start of a text, such as adding a space.
        lead_in = text[max(0, start - _CUT_CONTEXT_CHARS) : start]
        piece = lead_in + text[start:stop]
        is_small = len(piece) <= PIECE_CHARS
        with nullcontext() if is_small else make_room(measure(tokenizer, piece, 4 * len(piece)).scratch_bytes):
            encoded = tokenizer.encode(piece, add_special_tokens=False)
        tokens += encoded[len(tokenizer.encode(lead_in, add_special_tokens=False)) :]
    tokens.extend(after)
    return tokens


def _safe_cuts(tokenizer: Tokenizer, text: str) -> Iterator[int]:
    """Ends of words, about half a piece apart, at which the text that follows changes none of the tokens before."""
    stride = PIECE_CHARS // 2 - _CUT_CONTEXT_CHARS
    position = stride
    while position + stride < len(text):
        ends = (match.start() for match in _WORD_END.finditer(text, position, position + stride))
        cut_point = next(
            (end for end in itertools.islice(ends, _CUT_TRIES) if _is_safe_cut(tokenizer, text, end)), None
        )
        if cut_point is not None:
            yield cut_point
        position = (cut_point or position) + stride


def _is_safe_cut(tokenizer: Tokenizer, text: str, cut: int) -> bool:
    left = tokenizer.encode(text[cut - _CUT_CONTEXT_CHARS : cut], add_special_tokens=False)
    across = tokenizer.encode(text[cut - _CUT_CONTEXT_CHARS : cut + _CUT_CONTEXT_CHARS], add_special_tokens=False)
    return across[: len(left)] == left


def _pieces(text: str, from_end: bool) -> Iterator[str]:
    """Each cut falls just before a space if one is near, where it seldom changes the tokens."""
    start, stop = 0, len(text)
    while stop - start > PIECE_CHARS:
        if from_end:
            cut = max(text.find(" ", stop - PIECE_CHARS, stop - PIECE_CHARS // 2), stop - PIECE_CHARS)
            yield text[cut:stop]
            stop = cut
        else:
            cut = text.rfind(" ", start + PIECE_CHARS // 2, start + PIECE_CHARS)
            cut = cut if cut > 0 else start + PIECE_CHARS
            yield text[start:cut]
            start = cut
    yield text[start:stop]
