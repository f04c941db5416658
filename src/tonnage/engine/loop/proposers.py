"""Proposers for speculative decoding: the protocol, and n-gram prompt lookup. See also `draft_proposer.py`."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from tonnage.core.options import Speculation
from tonnage.scheduler.drafts import Draft
from tonnage.scheduler.sequence import Sequence
from tonnage.scheduler.step import Step

# One table of 1 MiB serves all sequences. An entry is checked against the text, so a collision only loses a draft.
_TABLE_ENTRIES = 1 << 18
# How fast the hit rate forgets. One miss in a long copy must not stop the drafts; a few in a row must.
_HIT_WEIGHT = 0.2


class Proposer(Protocol):
    """A source of draft tokens. It only reads the sequences: the scheduler decides which drafts a step verifies."""

    def propose(self, seqs: Iterable[Sequence]) -> dict[Sequence, Draft]:
        """Drafts for any of these. A sequence may come again with no new token, or skip some steps."""

    def record_step(self, step: Step, seconds: float) -> None:
        """A step of the served model has taken this long."""

    def release(self, seq: Sequence) -> None:
        """The sequence has finished."""


@dataclass(slots=True)
class _Match:
    """How a sequence's latest tokens repeat its earlier ones."""

    num_read: int = 0  # of its tokens
    source: int = 0  # position of the token that is expected to come again; 0 if there is none
    hit_rate: float = 0.5  # of the recent expectations


class NgramProposer:
    """Prompt lookup: what followed a sequence's last few tokens before will follow them again.

    Each expectation is scored against the token that then comes, whether or not a step verified it. So a sequence whose
    drafts fail spends nothing on them, and still notices when its text starts to repeat.
    """

    def __init__(self, speculation: Speculation) -> None:
        self._num_tokens = speculation.num_speculative_tokens
        longest, shortest = speculation.prompt_lookup_max, speculation.prompt_lookup_min
        self._sizes = sorted({longest, (longest + shortest) // 2, shortest}, reverse=True)
        self._ends = array("i", [0]) * _TABLE_ENTRIES  # where each n-gram last ended
        self._matches: dict[Sequence, _Match] = {}

    def propose(self, seqs: Iterable[Sequence]) -> dict[Sequence, Draft]:
        drafts = {}
        for seq in seqs:
            match = self._matches.setdefault(seq, _Match())
            self._read(seq, match)
            if match.source:
                period = len(seq.tokens) - match.source  # past the end, the text loops
                count = min(self._num_tokens, seq.max_length - len(seq.tokens))
                tokens = [seq.tokens[match.source + index % period] for index in range(count)]
                drafts[seq] = Draft(tokens, match.hit_rate)
        return drafts

    def record_step(self, step: Step, seconds: float) -> None:
        """Its drafts cost nothing to make, so the scheduler's fixed rule is enough."""

    def release(self, seq: Sequence) -> None:
        self._matches.pop(seq, None)

    def _read(self, seq: Sequence, match: _Match) -> None:
        """Take in the tokens that are new. A copy is followed for as long as it holds, and only then looked up anew."""
        tokens, prompt_tokens = seq.tokens, len(seq.input.prompt)
        for end in range(match.num_read + 1, len(tokens) + 1):
            if match.source:
                hit = tokens[match.source] == tokens[end - 1]
                match.hit_rate += _HIT_WEIGHT * (hit - match.hit_rate)
                match.source = match.source + 1 if hit else 0
            for size in self._sizes:
                if size <= end:
                    gram = tokens[end - size : end]
                    entry = hash((seq.order, *gram)) % _TABLE_ENTRIES
                    before, self._ends[entry] = self._ends[entry], end
                    wanted = end >= prompt_tokens and not match.source
                    if wanted and size <= before < end and tokens[before - size : before] == gram:
                        match.source = before
        match.num_read = len(tokens)
