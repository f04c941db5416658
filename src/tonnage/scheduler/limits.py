"""What the plan gives the scheduler to work with."""

from collections.abc import Sequence
from dataclasses import dataclass

from tonnage.core.options import Speculation


@dataclass(frozen=True)
class Limits:
    windows: Sequence[int | None]  # of each group of layers
    device_pages: int
    host_pages: int
    disk_pages: int
    chunk_tokens: int
    max_sequences: int
    prefix_caching: bool = True
    state_pages: int = 0  # that each request holds for its linear-attention layers
    short_tokens: int = 0  # LongRoPE: a sequence that grows past this is computed again, as all its angles change
    speculation: Speculation | None = None
