"""The image encoder: embeddings for one chunk of a prompt at a time. The tower runs on a tile when a row needs it."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from tonnage.core.errors import InputError, TonnageError
from tonnage.core.process import return_free_memory
from tonnage.core.sequences import PlacedImage
from tonnage.models.families.gemma3 import Gemma3Tower
from tonnage.models.families.gemma4_vision import Gemma4Embedder, Gemma4Tower
from tonnage.models.families.mistral3 import PixtralTower
from tonnage.models.families.phi3 import Phi3Tower
from tonnage.models.families.qwen3_vl import QwenTower
from tonnage.models.families.smolvlm import SmolVlmTower
from tonnage.planner.memory.tower import OPEN_IMAGES
from tonnage.spec.image_tower import ImageTower, Size
from tonnage.vision.gemma3 import Gemma3Network
from tonnage.vision.gemma4 import Gemma4EmbedderNetwork, Gemma4Network
from tonnage.vision.network import Indices, Network, Tile
from tonnage.vision.phi3 import Phi3Network
from tonnage.vision.pictures import with_pixels
from tonnage.vision.pixtral import PixtralNetwork
from tonnage.vision.qwen3_vl import QwenNetwork
from tonnage.vision.smolvlm import SmolVlmNetwork

_NETWORKS: dict[type[ImageTower], Callable[[Any], Network]] = {
    SmolVlmTower: SmolVlmNetwork,
    Phi3Tower: Phi3Network,
    PixtralTower: PixtralNetwork,
    QwenTower: QwenNetwork,
    Gemma3Tower: Gemma3Network,
    Gemma4Tower: Gemma4Network,
    Gemma4Embedder: Gemma4EmbedderNetwork,
}


@dataclass
class _OpenImage:
    share: float  # of the memory that the largest image takes
    tiles: Sequence[Tile]
    tile_of_row: Indices
    place_of_row: Indices
    encoded: OrderedDict[int, torch.Tensor] = field(default_factory=OrderedDict)


class TileEncoder:
    """An `ImageEncoder` that keeps the tiles of the latest images between chunks."""

    def __init__(self, tower: ImageTower, load: Callable[..., Network], threads: int) -> None:
        """`load` is `load_module`, with its source, type and device."""
        self._tower, self._threads = tower, threads
        self._open = OrderedDict[bytes, _OpenImage]()
        with torch.device("meta"):
            empty = _NETWORKS[type(tower)](tower)
        try:
            self._network = load(lambda: empty, stored_name=empty.stored_name)
        except InputError as error:
            raise InputError(f"{error}; or serve text alone, with --language-model-only") from None
        self._network.loaded()

    def rows(self, image: PlacedImage, first: int, stop: int) -> NDArray[np.float32]:
        with self._computing():
            opened = self._opened(image)
            tiles, places = opened.tile_of_row[first:stop], opened.place_of_row[first:stop]
            rows = np.empty((stop - first, (1 + self._tower.deepstack_layers) * self._tower.hidden), np.float32)
            for tile in dict.fromkeys(tiles.tolist()):
                rows[tiles == tile] = self._encoded(opened, tile)[places[tiles == tile]].float().numpy()
        if stop == len(opened.tile_of_row):  # it goes first, before any image that a prompt is in the middle of
            self._open.move_to_end(image.digest, last=False)
        return rows.reshape(len(rows), -1, self._tower.hidden)

    def _opened(self, image: PlacedImage) -> _OpenImage:
        """The images that were used longest ago are closed before a new one is opened."""
        tower = self._tower
        share = min(1, (image.stop - image.start) / tower.tile_rows) if tower.max_tiles == 1 else 1

        def cut(picture: Image.Image) -> _OpenImage:
            return _OpenImage(share, self._network.cut(picture), *self._network.order(Size(*picture.size)))

        if image.digest not in self._open:
            while share + sum(each.share for each in self._open.values()) > OPEN_IMAGES:
                self._open.popitem(last=False)
            self._open[image.digest] = with_pixels(image.data, tower.max_pixels, cut)
        self._open.move_to_end(image.digest)
        return self._open[image.digest]

    def _encoded(self, opened: _OpenImage, tile: int) -> torch.Tensor:
        """A tile's rows, on the host. The tile that was used longest ago goes before a new one is encoded."""
        if tile not in opened.encoded:
            if len(opened.encoded) == self._tower.open_tiles:
                opened.encoded.popitem(last=False)
            opened.encoded[tile] = self._network.encode(opened.tiles, tile).cpu()
        opened.encoded.move_to_end(tile)
        return opened.encoded[tile]

    @contextlib.contextmanager
    def _computing(self) -> Iterator[None]:
        """The process may be a user's, with a count of threads of its own."""
        threads = torch.get_num_threads()
        torch.set_num_threads(self._threads)
        try:
            with torch.inference_mode():
                yield
        except torch.OutOfMemoryError:
            raise TonnageError("the GPU had no memory left to encode an image: is another program using it?") from None
        finally:
            torch.set_num_threads(threads)
            return_free_memory()
