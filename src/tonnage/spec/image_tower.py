"""A model's image encoder and its projector, as the planner and the runner see them.

An image is scaled and cut into tiles. The encoder turns a tile's patches into features, and each square of `merge` x
`merge` features is projected to a row, which takes the place of one token's embedding.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tonnage.core.sizes import MIB

Colour = tuple[float, ...]

MAX_URL_FILE_BYTES = 32 * MIB

CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


def max_file_bytes(max_pixels: int) -> int:
    """Of one image, and of those of one step. Pixels that are given in Python may not compress."""
    return max(MAX_URL_FILE_BYTES, 13 * max_pixels // 4)


class Size(NamedTuple):
    """An image's width and height, in pixels or in tiles."""

    width: int
    height: int


@dataclass(frozen=True)
class Vit:
    """A vision transformer, as far as the layer whose output is used."""

    width: int
    inner: int
    layers: int
    heads: int
    patch: int  # pixels a side
    side: int  # of the largest tile, in pixels
    activation: str  # as transformers names it
    eps: float

    @property
    def patches(self) -> int:
        return (self.side // self.patch) ** 2


@dataclass(frozen=True, kw_only=True)
class ImageTower(ABC):
    """The spec of a vision tower and its projector. Each family says how an image is scaled and put in the prompt."""

    token: int  # the prompt's placeholder for one row of an image
    vit: Vit
    merge: int
    hidden: int  # of a row
    mean: Colour
    std: Colour
    max_pixels: int  # of an image as it arrives
    # What images change in the decoder.
    mrope_axes: tuple[int, ...] = ()  # M-RoPE: the axis (time, height, width) by which each of RoPE's pairs turns
    bidirectional_layers: frozenset[int] = frozenset()  # in these, a tile's rows see each other
    deepstack_layers: int = 0  # a row comes with a further vector to add after each of this many first layers
    embedded_token: int | None = None  # what the decoder looks up in place of `token`, in tables of its own

    @property
    def tile_rows(self) -> int:
        """At most."""
        return self.vit.patches // self.merge**2

    @property
    def open_tiles(self) -> int:
        """How many tiles can have rows on both sides of a chunk's end."""
        return 1

    @property
    @abstractmethod
    def max_tiles(self) -> int: ...

    @abstractmethod
    def placeholder(self, index: int) -> str:
        """What stands for a prompt's image of this index in its text."""

    @abstractmethod
    def scaled(self, size: Size) -> Size:
        """The size to which an image is first scaled."""

    @abstractmethod
    def prompt_replacement(self, size: Size) -> Iterator[str | int]:
        """What the placeholder of an image of this size becomes: pieces of text, and counts of rows."""
