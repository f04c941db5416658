"""Image embeddings in a step: they replace the rows of their placeholder tokens."""

import functools
import itertools
from collections.abc import Iterator
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tonnage.core.errors import TonnageError
from tonnage.core.sequences import PlacedImage
from tonnage.kernels.interface import Backend, Tensor
from tonnage.planner.memory.tower import HANDED_ROWS
from tonnage.planner.plan import RankPlan
from tonnage.runner.batch import Batch, Failure
from tonnage.runner.loader.checkpoint import TensorSource
from tonnage.runner.loader.torch_module import load_module
from tonnage.spec.model import ModelSpec


class ImageEncoder(Protocol):
    """A vision tower, as the runner uses it."""

    def rows(self, image: PlacedImage, first: int, stop: int) -> NDArray[np.float32]:
        """[row, vector, hidden], counting the image's rows from 0. Deepstack's vectors follow the embedding."""


def load_encoder(spec: ModelSpec, plan: RankPlan, source: TensorSource) -> ImageEncoder | None:
    """Each rank of the first stage has one, if the model has a tower."""
    if not spec.tower or plan.layers.start:
        return None
    from tonnage.vision.encoder import TileEncoder  # imports torch and transformers

    load = functools.partial(load_module, source=source, dtype=spec.dtype, device=plan.device)
    return TileEncoder(spec.tower, load, plan.threads)


def write_images(
    batch: Batch, encoder: ImageEncoder, backend: Backend, hidden_states: Tensor, deepstack: Tensor | None
) -> list[Failure]:
    """`deepstack` is [row, layer, hidden]. It gets the images' further vectors, and zeros in every other row."""
    failures = []
    if deepstack is not None:
        deepstack[: len(batch.tokens)] = 0
    for span, image, first, places in batch.images:
        try:
            for done in range(0, len(places), HANDED_ROWS):
                some = places[done : done + HANDED_ROWS]
                rows = encoder.rows(image, first + done, first + done + len(some))
                for source, target in _runs(some):
                    backend.write(hidden_states[target], np.ascontiguousarray(rows[source, 0]))
                    if deepstack is not None:
                        backend.write(deepstack[target], np.ascontiguousarray(rows[source, 1:]))
        except TonnageError as error:
            failures.append(Failure(span, str(error)))
    return failures


def _runs(places: list[int]) -> Iterator[tuple[slice, slice]]:
    """Each run of consecutive places, as a slice of the list and as a slice of the step's rows."""
    for shift, run in itertools.groupby(range(len(places)), lambda index: places[index] - index):
        indices = list(run)
        start, stop = indices[0], indices[-1] + 1
        yield slice(start, stop), slice(shift + start, shift + stop)
