"""The scheduler's configuration."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    """The scheduler's configuration, which the plan decides."""

    windows: Sequence[int | None]  # of each group of layers
    device_pages: int
    host_pages: int
    disk_pages: int
    chunk_tokens: int
    max_sequences: int
    long_prefill_tokens: int = 0  # the most that one prompt takes of a step while there are other sequences; 0 is off
    prefix_caching: bool = True
    state_pages: int = 0  # that each sequence holds for its recurrent state, and that a snapshot of it takes
    short_tokens: int = 0  # LongRoPE: a sequence that grows past this is computed again, as all its angles change
    whole_prompts: bool = False  # an encoder's prompt is never cut into chunks
    adapter_slots: int = 0  # the sequences under way have at most this many adapters between them
    image_bytes: int = 0  # the most that the files of one step's images take; no one file takes more
    bidirectional_tokens: int = 0  # the longest range that a chunk may not cut; it fits in a step beside all decodes
    speculative: bool = False  # steps may be given drafts, which a proposer makes from every token so far
    stages: int = 1  # of the pipeline; each can work on a step of its own
    async_scheduling: bool = False  # a single stage takes the next step while it runs this one
    feeds_tokens: bool = False  # and can give it the tokens that this one samples, before the host has seen them

    @property
    def open_steps(self) -> int:
        return self.stages + self.async_scheduling
