"""The ranges of a prompt whose tokens see each other, as Gemma's image tokens do.

A token's keys then depend on the rest of its range, so a chunk never ends inside one. It may start inside one, after a
hit in the prefix cache: those pages were computed with the whole range, and their hashes cover its image.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from operator import itemgetter

from tonnage.core.sequences import PlacedImage


class BidirectionalRanges:
    """One sequence's bidirectional ranges, each a start and a stop, in order."""

    def __init__(self, images: Iterable[PlacedImage]) -> None:
        self._ranges = [each for image in images for each in image.bidirectional]

    def overlapping(self, start: int, stop: int) -> list[tuple[int, int]]:
        ranges = self._ranges
        return ranges[bisect_right(ranges, start, key=itemgetter(1)) : bisect_left(ranges, stop, key=itemgetter(0))]

    def min_chunk(self, start: int) -> int:
        """The fewest tokens that a chunk from this position can have."""
        ranges = self.overlapping(start, start + 1) if self._ranges else ()
        return ranges[0][1] - start if ranges else 1

    def trimmed(self, start: int, num_tokens: int) -> int:
        """The length of a chunk, less any range that it would end inside."""
        ranges = self.overlapping(start, start + num_tokens)
        if ranges and ranges[-1][1] > start + num_tokens:
            return max(0, ranges[-1][0] - start)
        return num_tokens
