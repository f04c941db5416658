"""Guesses a sequence's next tokens from its own text: what followed its last few tokens before will follow them again.

A guess is scored against the token that then comes, whether or not a step ran it. So a sequence whose guesses fail
spends no rows on them, and still notices when its text starts to repeat.
"""

from array import array

from tonnage.core.options import Speculation
from tonnage.scheduler.sequence import Sequence

# One table of 1 MiB serves all sequences. An entry is checked against the text, so a collision only loses a guess.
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

    def propose_for(self, seq: Sequence, step_tokens: int) -> list[int]:
        """The next tokens that are likely enough to be worth a row each, in a step that has so many already."""
        if seq.input.sampling.constraint or (step_tokens >= _FULL_STEP_ROWS and not seq.spilled):
            return []
        self._read(seq)
        tokens, source = seq.tokens, seq.ngram_match.source
        drafts: list[int] = []
        while source and len(drafts) < min(self._most, seq.max_length - len(tokens) - 1):
            cheap = seq.spilled or step_tokens + len(drafts) < _CHEAP_ROWS
            if seq.ngram_match.hit_rate ** (len(drafts) + 1) < (_MIN_CHANCE_CHEAP if cheap else _MIN_CHANCE_DEAR):
                break
            drafts.append(tokens[source + len(drafts) % (len(tokens) - source)])  # past the end, the text loops
        return drafts

    def _read(self, seq: Sequence) -> None:
        """Take in the tokens that are new. A copy is followed for as long as it holds, and only then looked up anew."""
        tokens, ngram_match, prompt_tokens = seq.tokens, seq.ngram_match, len(seq.input.prompt)
        for end in range(ngram_match.read + 1, len(tokens) + 1):
            if ngram_match.source:
                hit = tokens[ngram_match.source] == tokens[end - 1]
                ngram_match.hit_rate += _HIT_WEIGHT * (hit - ngram_match.hit_rate)
                ngram_match.source = ngram_match.source + 1 if hit else 0
            for size in self._sizes:
                if size <= end:
                    gram = tokens[end - size : end]
                    entry = hash((seq.order, *gram)) % _TABLE_ENTRIES
                    before, self._ends[entry] = self._ends[entry], end
                    wanted = end >= prompt_tokens and not ngram_match.source
                    if wanted and size <= before < end and tokens[before - size : before] == gram:
                        ngram_match.source = before
        ngram_match.read = len(tokens)
