"""Incremental detokenization: tokens to text, one at a time, and never half a character."""

from collections.abc import Collection, Sequence

from tonnage.text.tokenizer.base import REPLACEMENT, Tokenizer

_CHARACTER_TOKENS = 4  # the most that one character spans
_MAX_UNDECIDED_TOKENS = 64  # a longer run that never ends on a whole character is not text, and is let through


class Detokenizer:
    """The incremental detokenizer of one sequence.

    Decodes each new token together with the ones before it, which decide its leading space and its bytes.
    """

    __slots__ = ("_context_tokens", "_decode", "_never_skipped", "_sent_chars", "_skipped", "_window")

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int] = (),
        *,
        skip_special_tokens: bool = True,
        never_skipped: Collection[int] = (),
    ) -> None:
        self._decode = tokenizer.decode
        self._never_skipped = never_skipped
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        endings = (list(prompt[-count:]) for count in range(1, _CHARACTER_TOKENS + 1))
        self._restart(next((tokens for tokens in endings if REPLACEMENT not in self._decode(tokens)), []))

    def push(self, token: int) -> str:
        """The text that this token completes."""
        if token in self._skipped and token not in self._never_skipped:
            return ""
        self._window.append(token)
        text = self._decode(self._window)
        if text.endswith(REPLACEMENT) and len(self._window) - self._context_tokens < _MAX_UNDECIDED_TOKENS:
            new = text.rstrip(REPLACEMENT)[self._sent_chars :]
            self._sent_chars += len(new)
            return new
        new = text[self._sent_chars :]
        if new:
            self._restart(self._window[self._context_tokens :])
        else:
            self._restart(self._window[-2 * _CHARACTER_TOKENS :])  # a token with no text is no context
        return new

    def flush(self) -> str:
        """What is left when the tokens end: U+FFFD for a character that was cut off."""
        undecided = self._window[self._context_tokens :]
        alone = self._decode(undecided)
        self._restart([])
        return alone[len(alone.rstrip(REPLACEMENT)) :]

    def _restart(self, context: list[int]) -> None:
        self._window = context
        self._context_tokens = len(context)
        self._sent_chars = len(self._decode(context))
