"""The image encoder: embeddings for one chunk of a prompt at a time. The tower runs on a tile when a row needs it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from tonnage.core.errors import InputError, TonnageError
from tonnage.core.process import return_free_memory
from tonnage.core.sequences import PlacedImage
from tonnage.models.families.mistral3 import PixtralTower
from tonnage.models.families.phi3 import Phi3Tower
from tonnage.models.families.smolvlm import SmolVlmTower
from tonnage.planner.memory.tower import OPEN_IMAGES
from tonnage.spec.image_tower import ImageTower, Size
from tonnage.vision.network import Indices, Network, Tile
from tonnage.vision.phi3 import Phi3Network
from tonnage.vision.pictures import with_pixels
from tonnage.vision.pixtral import PixtralNetwork
from tonnage.vision.smolvlm import SmolVlmNetwork

Key = TypeVar("Key")
Value = TypeVar("Value")

_NETWORKS: dict[type[ImageTower], Callable[[Any], Network]] = {
    SmolVlmTower: SmolVlmNetwork,
    Phi3Tower: Phi3Network,
    PixtralTower: PixtralNetwork,
}


@dataclass
class _OpenImage:
    tiles: Sequence[Tile]
    tile_of_row: Indices
    place_of_row: Indices
    encoded: dict[int, NDArray[np.float32]] = field(default_factory=dict)


class TileEncoder:
    """An `ImageEncoder` that keeps the tiles of the latest images between chunks."""

    def __init__(self, tower: ImageTower, load: Callable[..., Network], threads: int) -> None:
        """`load` is `load_module`, with its source, type and device."""
        self._tower, self._threads = tower, threads
        self._open: dict[bytes, _OpenImage] = {}
        with torch.device("meta"):
            empty = _NETWORKS[type(tower)](tower)
        try:
            self._network = load(lambda: empty, stored_name=empty.stored_name)
        except InputError as error:
            raise InputError(f"{error}; or serve text alone, with --language-model-only") from None
        self._network.loaded()

    def rows(self, image: PlacedImage, first: int, stop: int) -> NDArray[np.float32]:
        with self._computing():
            opened = _kept(self._open, OPEN_IMAGES, image.digest, lambda _: self._opened(image))
            tiles, places = opened.tile_of_row[first:stop], opened.place_of_row[first:stop]

            def encode(tile: int) -> NDArray[np.float32]:
                return self._network.encode(opened.tiles, tile).float().cpu().numpy()

            rows = np.empty((stop - first, self._tower.hidden), np.float32)
            for tile in dict.fromkeys(tiles.tolist()):
                rows[tiles == tile] = _kept(opened.encoded, self._tower.open_tiles, tile, encode)[places[tiles == tile]]
        return rows.reshape(len(rows), -1, self._tower.hidden)

    def _opened(self, image: PlacedImage) -> _OpenImage:
        def cut(picture: Image.Image) -> _OpenImage:
            return _OpenImage(self._network.cut(picture), *self._network.order(Size(*picture.size)))

        return with_pixels(image.data, self._tower.max_pixels, cut)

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


def _kept(cache: dict[Key, Value], capacity: int, key: Key, make: Callable[[Key], Value]) -> Value:
    """The entry that was used longest ago goes before a new one is made."""
    if key not in cache and len(cache) == capacity:
        del cache[next(iter(cache))]
    cache[key] = cache.pop(key) if key in cache else make(key)
    return cache[key]
