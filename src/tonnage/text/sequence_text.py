"""Incremental detokenization of one sequence's output."""

from tonnage.core.sequences import SequenceInput
from tonnage.text.parsers.markers import flagged
from tonnage.text.tokenizer.base import Tokenizer
from tonnage.text.tokenizer.detokenizer import Detokenizer


class SequenceText:
    """A detokenizer that follows a sequence's TextOptions.

    Equal tokens always give equal text. So the stop checker and the output processor each have one, and agree on
    every offset.
    """

    __slots__ = ("_detokenizer", "_hidden", "_markers")

    def __init__(self, tokenizer: Tokenizer, seq_input: SequenceInput, *, flags_markers: bool = False) -> None:
        """`flags_markers` is for text that goes to a reply parser: see `parsers/markers.py`."""
        text = seq_input.text
        self._detokenizer = Detokenizer(
            tokenizer, seq_input.prompt, skip_special_tokens=text.skip_special_tokens, never_skipped=text.marker_ids
        )
        self._hidden = frozenset() if text.include_stop else seq_input.sampling.stop_token_ids
        self._markers = {token: tokenizer.token_name(token) for token in text.marker_ids if flags_markers}

    def push(self, token: int) -> str:
        text = "" if token in self._hidden else self._detokenizer.push(token)
        if token not in self._markers:
            return text
        before, marker, after = text.rpartition(self._markers[token])
        return before + flagged(marker) + after if marker else text

    def flush(self) -> str:
        return self._detokenizer.flush()
