"""What images change about a step's positions: M-RoPE's three axes, and how far ahead a row sees."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from tonnage.core.sequences import PlacedImage
from tonnage.scheduler.step import ScheduledSeq


def mrope_positions(seqs: Iterable[ScheduledSeq]) -> NDArray[np.int32]:
    """[axis, row] for the axes time, height and width. They depend on the prompt alone, never on an earlier step."""
    return np.hstack([_mrope_positions(seq.input.images, start, start + count) for seq, start, count in seqs])


def last_visible(seqs: Iterable[ScheduledSeq]) -> list[int]:
    """The last position that each row sees in a bidirectional layer: its own, or the last of its range."""
    positions: list[int] = []
    for seq, start, count in seqs:
        own = list(range(start, start + count))
        for first, stop in seq.bidirectional.overlapping(start, start + count):
            first = max(first, start)
            own[first - start : stop - start] = [stop - 1] * (stop - first)
        positions += own
    return positions


def _mrope_positions(images: Iterable[PlacedImage], start: int, stop: int) -> NDArray[np.int32]:
    """An image's rows share one time, and count lines and columns from there. Text goes on after its longer side."""
    positions = np.tile(np.arange(start, stop, dtype=np.int32), (3, 1))
    saved = 0  # how far the positions have fallen behind the tokens' indices
    done = start  # the positions before it are final
    for image in images:
        if image.start >= stop:
            break
        rows = image.stop - image.start
        if image.stop > start:
            first, last = max(start, image.start), min(stop, image.stop)
            positions[:, done - start : first - start] -= saved
            lines, columns = np.divmod(np.arange(first, last) - image.start, image.columns)
            grid = np.stack([np.zeros_like(lines), lines, columns])
            positions[:, first - start : last - start] = image.start - saved + grid
            done = last
        saved += rows - max(image.columns, rows // image.columns)
    positions[:, done - start :] -= saved
    return positions
