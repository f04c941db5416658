"""The token budget of one step, as prompts take from it in their order."""

from tonnage.scheduler.sequence import Request


class TokenBudget:
    """A prompt that would use up the budget is cut to half, and leaves the rest to much shorter or more urgent ones.

    Prompts of like length still run one after another, which gives the least mean time to their first tokens.
    """

    def __init__(self, tokens: int, cap: int) -> None:
        self.left = tokens
        self.cap = cap  # the most that one prompt may take
        self.last_cut: Request | None = None
        self._cut_tokens = 0  # that it had left to compute

    def longest(self, request: Request) -> int:
        """The most tokens that the request may have left to compute, if it is to join this step."""
        if self.last_cut is None or request.job.priority < self.last_cut.job.priority:
            return len(request.tokens)
        return max(self.left, self._cut_tokens // 2) if request.job.priority == self.last_cut.job.priority else 0

    def offer(self, request: Request, start: int) -> int:
        """The tokens that the request may take, from position `start` on."""
        tokens = max(0, len(request.tokens) - start)
        if tokens > self.longest(request):
            return 0
        return (self.left + 1) // 2 if self._must_cut(tokens) else min(tokens, self.cap)

    def spend(self, request: Request, start: int, rows: int) -> None:
        tokens = len(request.tokens) - start
        if self._must_cut(tokens):
            self.last_cut, self._cut_tokens = request, tokens
        self.left -= rows

    def _must_cut(self, tokens: int) -> bool:
        return tokens > self.left and self.cap >= self.left
