"""Incremental detokenization of one sequence's output."""

from tonnage.core.sequences import SequenceInput
from tonnage.text.tokenizer.base import Tokenizer
from tonnage.text.tokenizer.detokenizer import Detokenizer


class SequenceText:
    """A detokenizer that follows a sequence's TextOptions.

    Equal tokens always give equal text. So the stop checker and the output processor each have one, and agree on
    every offset.
    """

    __slots__ = ("_detokenizer", "_hidden")

    def __init__(self, tokenizer: Tokenizer, seq_input: SequenceInput) -> None:
        text = seq_input.text
        self._detokenizer = Detokenizer(
            tokenizer, seq_input.prompt, skip_special_tokens=text.skip_special_tokens, never_skipped=text.marker_ids
        )
        self._hidden = frozenset() if text.include_stop else seq_input.sampling.stop_token_ids

    def push(self, token: int) -> str:
        return "" if token in self._hidden else self._detokenizer.push(token)

    def flush(self) -> str:
        return self._detokenizer.flush()
