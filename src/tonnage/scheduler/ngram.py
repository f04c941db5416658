"""Guesses a request's next tokens from its own text: what followed its last few tokens before will follow them again.

A guess is scored against the token that then comes, whether or not a step ran it. So a request whose guesses fail
spends no rows on them, and still notices when its text starts to repeat.
"""

from array import array

from tonnage.core.options import Speculation
from tonnage.scheduler.sequence import Request

# One table of 1 MiB serves all requests. An entry is checked against the text, so a collision only loses a guess.
_TABLE_ENTRIES = 1 << 18
# How fast the hit rate forgets. One miss in a long copy must not stop the drafts; a few in a row must.
_HIT_WEIGHT = 0.2
# On a CPU, the first rows of a step share its wait for the weights, and each adds about 7% to its time. A later row
# adds 20%, to a step that already yields three tokens or more. A spilled step waits for its pages, so all are cheap.
_CHEAP_ROWS = 4
_MIN_CHANCE_CHEAP, _MIN_CHANCE_DEAR = 0.3, 0.7
_FULL_STEP_ROWS = 8


class NgramProposer:
    def __init__(self, speculation: Speculation) -> None:
        self._most = speculation.num_speculative_tokens
        longest, shortest = speculation.prompt_lookup_max, speculation.prompt_lookup_min
        self._sizes = sorted({longest, (longest + shortest) // 2, shortest}, reverse=True)
        self._ends = array("i", [0]) * _TABLE_ENTRIES  # where each n-gram last ended

    def guess(self, request: Request, step_rows: int) -> list[int]:
        """The next tokens that are likely enough to be worth a row each, in a step that has so many already."""
        if request.job.sampling.constraint or (step_rows >= _FULL_STEP_ROWS and not request.spilled):
            return []
        self._read(request)
        tokens, source = request.tokens, request.echo.source
        drafts: list[int] = []
        while source and len(drafts) < min(self._most, request.max_length - len(tokens) - 1):
            cheap = request.spilled or step_rows + len(drafts) < _CHEAP_ROWS
            if request.echo.hit_rate ** (len(drafts) + 1) < (_MIN_CHANCE_CHEAP if cheap else _MIN_CHANCE_DEAR):
                break
            drafts.append(tokens[source + len(drafts) % (len(tokens) - source)])  # past the end, the text loops
        return drafts

    def _read(self, request: Request) -> None:
        """Take in the tokens that are new. A copy is followed for as long as it holds, and only then looked up anew."""
        tokens, echo, prompt_tokens = request.tokens, request.echo, len(request.job.prompt)
        for end in range(echo.read + 1, len(tokens) + 1):
            if echo.source:
                hit = tokens[echo.source] == tokens[end - 1]
                echo.hit_rate += _HIT_WEIGHT * (hit - echo.hit_rate)
                echo.source = echo.source + 1 if hit else 0
            for size in self._sizes:
                if size <= end:
                    gram = tokens[end - size : end]
                    entry = hash((request.order, *gram)) % _TABLE_ENTRIES
                    before, self._ends[entry] = self._ends[entry], end
                    wanted = end >= prompt_tokens and not echo.source
                    if wanted and size <= before < end and tokens[before - size : before] == gram:
                        echo.source = before
        echo.read = len(tokens)
