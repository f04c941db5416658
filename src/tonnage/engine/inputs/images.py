"""The interface for a request's images, and its implementation for a model that takes none."""

import contextlib
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn, Protocol

from tonnage.core.budget import Reserve
from tonnage.core.errors import InputError
from tonnage.core.sequences import PlacedImage
from tonnage.spec.model import ModelSpec
from tonnage.text.chat.messages import ImageMarking, image_sources


class Images(Protocol):
    """How a model takes images."""

    @property
    def marking(self) -> ImageMarking | None: ...

    def of_chat(self, messages: object) -> Sequence[object]:
        """For a caller that waits, and holds one conversation's images at a time."""

    def holding(self, messages: object, reserve: Reserve) -> contextlib.AbstractAsyncContextManager[Sequence[object]]:
        """The same, off the event loop, with their bytes leased until the block ends."""

    def inline_chars(self, messages: object) -> int:
        """Of their data: URLs, which are never copied as text is."""

    def place(
        self,
        text: str | None,
        tokens: "array[int] | None",
        given: Sequence[object],
        add_special_tokens: bool,
        encode: Callable[[str], Sequence[int]],
        most_tokens: int,
    ) -> tuple[str | None, "array[int]", list[PlacedImage]]:
        """The text to show for a prompt, all its tokens, and its images' places. `encode` adds no special tokens."""


class NoImages:
    """`Images` for a model that is served without a tower: it refuses them, and says why."""

    marking = None

    def __init__(self, spec: ModelSpec | None = None, turned_off: bool = False) -> None:
        if not (spec and spec.tower_parameters):
            self._why = "this model reads only text: images need one like Qwen3.5, Gemma 4 or SmolVLM"
        elif turned_off:
            self._why = "images are turned off: start without --language-model-only or an image limit of 0"
        else:
            self._why = f"Tonnage serves {spec.architecture} as text only: leave the images out"

    def of_chat(self, messages: object) -> Sequence[object]:
        if any(True for _ in image_sources(messages)):
            raise InputError(self._why, "messages")
        return []

    def holding(self, messages: object, reserve: Reserve) -> contextlib.nullcontext[Sequence[object]]:
        return contextlib.nullcontext(self.of_chat(messages))

    def inline_chars(self, messages: object) -> int:
        return 0

    def place(self, *_: object) -> NoReturn:
        raise InputError(self._why, "multi_modal_data")


def images_given(prompt: object) -> Sequence[object]:
    """Those under a prompt's `multi_modal_data`."""
    if not isinstance(prompt, Mapping) or (data := prompt.get("multi_modal_data")) is None:
        return ()
    if not isinstance(data, Mapping) or any(kind != "image" for kind in data):
        raise InputError('multi_modal_data takes only images: {"image": one, or a list}', "multi_modal_data")
    if prompt.get("mm_processor_kwargs"):
        raise InputError("mm_processor_kwargs is set for the engine, whose plan depends on it", "mm_processor_kwargs")
    images = data.get("image")
    return () if images is None else images if isinstance(images, list | tuple) else [images]
