"""A model's image encoder and its projector, as the planner and the runner see them.

An image is scaled and cut into tiles. The encoder turns a tile's patches into features, and each square of `merge` x
`merge` features is projected to a row, which takes the place of one token's embedding.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from tonnage.core.sizes import MIB
from tonnage.spec.weights.formats import WeightFormat

Colour = tuple[float, ...]

MAX_URL_FILE_BYTES = 32 * MIB
PIECE_PATCHES = 1024  # that pass through a layer at a time, in a tower whose tile is a whole image

# Allowances, each above the peaks that were measured on a CPU.
_ATTENTION_COPIES, _MLP_COPIES = 16, 6  # of a layer's input, and of its MLP's inner values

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

    def attention_values(self, patches: int) -> int:
        """The activations of a layer's attention over this many patches. It never holds their scores."""
        return _ATTENTION_COPIES * patches * self.width

    def mlp_values(self, patches: int) -> int:
        return _MLP_COPIES * patches * self.inner


@dataclass(frozen=True, kw_only=True)
class ImageTower(ABC):
    """The spec of a vision tower and its projector. Each family says how an image is scaled and put in the prompt."""

    token: int  # the prompt's placeholder for one row of an image
    parameters: int  # that are loaded
    vit: Vit
    merge: int
    hidden: int  # of a row
    mean: Colour
    std: Colour
    max_pixels: int  # of an image as it arrives
    max_scaled_pixels: int = 0  # the processor's max_pixels, where it has that setting
    stored_formats: tuple[WeightFormat, ...] = ()  # a checkpoint may hold its matrices in these; they load as floats
    # What images change in the decoder.
    mrope_axes: tuple[int, ...] = ()  # M-RoPE: the axis (time, height, width) by which each of RoPE's pairs turns
    bidirectional_layers: frozenset[int] = frozenset()  # in these, a tile's rows see each other
    deepstack_layers: int = 0  # a row comes with a further vector to add after each of this many first layers
    embedded_token: int | None = None  # what the decoder looks up in place of `token`, in tables of its own

    # The text that the model's chat template writes on the two sides of a placeholder.
    framing: ClassVar[tuple[str, str]] = ("", "")

    @property
    def tile_rows(self) -> int:
        """At most."""
        return self.vit.patches // self.merge**2

    @property
    def tile_patches(self) -> int:
        return self.tile_rows * self.merge**2

    @property
    def row_side(self) -> int:
        """Of the square that becomes one row, in pixels."""
        return self.vit.patch * self.merge

    @property
    def fp32_parameters(self) -> int:
        """Those that a CPU keeps in fp32: all but the matrices of `Linear` and `Embedding` layers."""
        vit = self.vit
        return vit.width * (3 * vit.patch**2 + 16) + vit.layers * (9 * vit.width + vit.inner) + 2 * self.hidden

    def activation_bytes(self, value_bytes: int) -> int:
        """Of one tile, computed in values of this size."""
        patches = self.tile_patches
        values = self.vit.attention_values(patches) + self.vit.mlp_values(patches)
        return value_bytes * values + 4 * (2 * 3 * patches * self.vit.patch**2 + self.tile_rows * self.hidden)

    def row_grid(self, size: Size) -> Size:
        """An image's rows across and down."""
        return Size(*(side // self.row_side for side in self.scaled(size)))

    def surrounding_text(self, size: Size) -> tuple[str, str]:
        """What a placeholder adds to the text before it and after it. Their tokens may merge with that text's."""
        return "", ""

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
