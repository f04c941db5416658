"""Image embeddings in a step: they replace the rows of their placeholder tokens."""

import functools
import itertools
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tonnage.core.errors import TonnageError
from tonnage.core.sequences import PlacedImage
from tonnage.kernels.interface import Backend, Tensor
from tonnage.planner.plan import RankPlan
from tonnage.runner.batch import Failure, ImageRows
from tonnage.runner.loader.checkpoint import TensorSource
from tonnage.runner.loader.torch_module import load_module
from tonnage.spec.model import ModelSpec


class ImageEncoder(Protocol):
    """A vision tower, as the runner uses it."""

    def rows(self, image: PlacedImage, first: int, stop: int) -> NDArray[np.float32]:
        """[row, hidden], counting the image's rows from 0."""


def load_encoder(spec: ModelSpec, plan: RankPlan, source: TensorSource) -> ImageEncoder | None:
    """Each rank of the first stage has one, if the model has a tower."""
    if not spec.tower or plan.layers.start:
        return None
    from tonnage.vision.encoder import TileEncoder  # imports torch and transformers

    load = functools.partial(load_module, source=source, dtype=spec.dtype, device="cuda" if plan.step.on_gpu else "cpu")
    return TileEncoder(spec.tower, load, plan.threads)


def write_images(
    images: Sequence[ImageRows], encoder: ImageEncoder, backend: Backend, hidden_states: Tensor
) -> list[Failure]:
    failures = []
    for span, image, first, places in images:
        try:
            rows = encoder.rows(image, first, first + len(places))
        except TonnageError as error:
            failures.append(Failure(span, str(error)))
            continue
        for shift, run in itertools.groupby(enumerate(places), lambda pair: pair[1] - pair[0]):
            indices = [index for index, _ in run]
            start, stop = indices[0], indices[-1] + 1
            backend.write(hidden_states[shift + start : shift + stop], rows[start:stop])
    return failures
