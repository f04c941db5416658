"""The token budget of one step, as prompts take from it in their order."""

from tonnage.scheduler.sequence import Sequence


class TokenBudget:
    """The tokens that one step has left for chunked prefill.

    A prompt that would use up the budget is cut to half, and leaves the rest to much shorter or more urgent ones.
    Prompts of like length still run one after another, which gives the least mean time to their first tokens.
    """

    def __init__(self, tokens: int, cap: int) -> None:
        self.left = tokens
        self.cap = cap  # the most that one prompt may take
        self.last_cut: Sequence | None = None
        self._cut_tokens = 0  # that it had left to compute

    def longest(self, seq: Sequence) -> int:
        """The most tokens that the sequence may have left to compute, if it is to join this step."""
        if self.last_cut is None or seq.input.priority < self.last_cut.input.priority:
            return len(seq.tokens)
        return max(self.left, self._cut_tokens // 2) if seq.input.priority == self.last_cut.input.priority else 0

    def offer(self, seq: Sequence, start: int) -> int:
        """The tokens that the sequence may take, from position `start` on."""
        tokens = max(0, len(seq.tokens) - start)
        if tokens > self.longest(seq):
            return 0
        offered = (self.left + 1) // 2 if self._must_cut(tokens) else min(tokens, self.cap)
        if seq.input.images and tokens:
            return max(offered, min(self.left, seq.bidirectional.min_chunk(start)))
        return offered

    def spend(self, seq: Sequence, start: int, num_tokens: int) -> None:
        tokens = len(seq.tokens) - start
        if self._must_cut(tokens):
            self.last_cut, self._cut_tokens = seq, tokens
        self.left -= num_tokens

    def _must_cut(self, tokens: int) -> bool:
        return tokens > self.left and self.cap >= self.left
