"""Speculative decoding in the scheduler: a proposer's draft, and how much of it a step should verify."""

from typing import NamedTuple

# On a CPU, the first tokens of a step share its wait for the weights, and each adds about 7% to its time. A later one
# adds 20%, to a step that already yields three tokens or more. A spilled step waits for its pages, so all are cheap.
_CHEAP_TOKENS = 4
_MIN_CHANCE_CHEAP, _MIN_CHANCE_DEAR = 0.3, 0.7
FULL_STEP_TOKENS = 8  # a resident step of this size gets no drafts, and takes no more that have a rate


class Draft(NamedTuple):
    """The speculative tokens that a proposer expects to come next in one sequence."""

    tokens: list[int]
    # The chance that each one is right, if those before it are. None if the proposer has found them all worthwhile.
    acceptance_rate: float | None

    def worthwhile(self, step_tokens: int, spilled: bool) -> int:
        """How many of them are likely enough to be worth verifying, in a step that has `step_tokens` already."""
        if self.acceptance_rate is None:
            return len(self.tokens)
        if step_tokens >= FULL_STEP_TOKENS and not spilled:
            return 0
        for index in range(len(self.tokens)):
            is_cheap = spilled or step_tokens + index < _CHEAP_TOKENS
            if self.acceptance_rate ** (index + 1) < (_MIN_CHANCE_CHEAP if is_cheap else _MIN_CHANCE_DEAR):
                return index
        return len(self.tokens)
