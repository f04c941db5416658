"""The settings by which a model's images are scaled and normalized."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from tonnage.core.errors import InputError
from tonnage.core.files.model_files import ModelFiles
from tonnage.models.common.config import Config
from tonnage.spec.image_tower import Colour
from tonnage.spec.model import ModelSpec

_FLAG = "--mm-processor-kwargs"
# vLLM's command lines have these. The first only holds other keys, and the rest are for video and audio.
_NOT_FOR_IMAGES = ("images_kwargs", "videos_kwargs", "audio_kwargs", "fps", "num_frames", "do_sample_frames")


def read_resample(settings: Config, usual: int) -> int:
    """The filter that scales an image, as Pillow numbers them."""
    return settings.get_int("resample", usual, minimum=0, maximum=5)


@dataclass(frozen=True)
class ImageProcessorConfig:
    """The image processor's settings: the model's own files, if it has them, and --mm-processor-kwargs."""

    stated: Config
    asked: Mapping[str, Any]
    max_pixels: int
    max_tokens: int | None = None  # --max-model-len, if it is a number

    @classmethod
    def load(cls, files: ModelFiles, asked: Mapping[str, Any], max_pixels: int, max_tokens: int | None) -> Self:
        """As in transformers, the newer file wins: saving a model again leaves the older one behind."""
        flag = Config(asked, _FLAG)
        asked = {**flag.get_section("images_kwargs").values, **asked}
        asked = {key: value for key, value in asked.items() if key not in _NOT_FOR_IMAGES}
        whole = Config(files.json("processor_config.json") or {}, f"processor_config.json of {files.name}")
        if whole.has("image_processor"):
            return cls(whole.get_section("image_processor"), asked, max_pixels, max_tokens)
        older = Config(files.json("preprocessor_config.json") or {}, f"preprocessor_config.json of {files.name}")
        return cls(older, asked, max_pixels, max_tokens)

    @property
    def flag(self) -> Config:
        return Config(self.asked, _FLAG)

    def or_published(self, published: Mapping[str, Any]) -> Self:
        """With the family's published settings if the model has no file of them, as where only a config is planned."""
        return self if self.stated.values else replace(self, stated=replace(self.stated, values=published))

    def settings(self, *changeable: str) -> Config:
        if unknown := [key for key in self.asked if key not in changeable]:
            raise InputError(
                f"--mm-processor-kwargs has {unknown[0]!r:.80}; this model takes {', '.join(changeable)}",
                "mm_processor_kwargs",
            )
        self.stated.require_on("do_resize", "do_rescale", "do_normalize")
        self.stated.require_unset("do_center_crop")
        if not math.isclose(self.stated.get_float("rescale_factor", 1 / 255), 1 / 255, rel_tol=1e-3):
            self.stated.refuse("rescale_factor", "Tonnage implements only 1/255")
        origin = f"--mm-processor-kwargs or {self.stated.origin}" if self.asked else self.stated.origin
        return Config({**self.stated.values, **self.asked}, origin)

    def common(
        self, config: Config, token_key: str, token: int, text: ModelSpec, mean: Colour, std: Colour
    ) -> dict[str, Any]:
        """The fields that every tower has, but for its shape. `token`, `mean` and `std` are the family's usual ones."""
        config = config.with_defaults(**{token_key: token})
        return {
            "token": config.get_int(token_key, minimum=0),
            "parameters": text.tower_parameters,
            "hidden": text.hidden_size,
            "mean": self._colour("image_mean", mean, positive=False),
            "std": self._colour("image_std", std, positive=True),
            "max_pixels": self.max_pixels,
        }

    def _colour(self, key: str, usual: Colour, positive: bool) -> Colour:
        channels = self.stated.with_defaults(**{key: usual}).get_list(key, 3)
        return tuple(channels.get_float(name, positive=positive) for name in channels.values)
