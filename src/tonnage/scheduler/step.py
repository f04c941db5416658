"""A step: the scheduler's output."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tonnage.scheduler.drafts import Draft
from tonnage.scheduler.pages import Move
from tonnage.scheduler.sequence import Sequence

Drafts = Mapping[Sequence, Draft]


class ScheduledSeq(NamedTuple):
    """One sequence's part of a step: a prefill chunk, or a decode."""

    seq: Sequence
    start: int
    num_tokens: int  # with the sequence's drafts, or the token that the step before this one samples


@dataclass
class Step:
    """The batch of one forward pass, and the page copies to make before it."""

    seqs: list[ScheduledSeq]
    moves: list[Move]
    spilled: bool = False
    dropped: set[Sequence] = field(default_factory=set)  # they have finished or been preempted since it opened

    @property
    def live_seqs(self) -> list[ScheduledSeq]:
        return [entry for entry in self.seqs if entry.seq not in self.dropped] if self.dropped else self.seqs
