"""A request's images, from its URLs or objects to checked files with a place in its prompt."""

import asyncio
import contextlib
import importlib.metadata
import threading
import time
from array import array
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from tonnage.config.engine_args import EngineArgs
from tonnage.core.budget import Reserve
from tonnage.core.errors import InputError, OverloadedError
from tonnage.core.packages import require_extra
from tonnage.core.sequences import PlacedImage
from tonnage.spec.image_tower import ImageTower
from tonnage.text.chat.messages import IMAGE_MARK, ImageMarking, image_sources
from tonnage.text.tokenizer.base import Tokenizer
from tonnage.vision.placing import ImageFile, Placer
from tonnage.vision.urls import MAX_FETCHES, Hold, UrlReader, is_inline

_TEXT_ALONE = "serve text alone with --language-model-only"
_OLDEST_TRANSFORMERS = (5, 27)


class ImageLoader:
    """Fetches, checks and places images, for a model with a vision tower. Safe to use from several threads."""

    def __init__(self, tower: ImageTower, tokenizer: Tokenizer, args: EngineArgs) -> None:
        _require_packages(args.model)
        self.marking = ImageMarking(tower.placeholder(0), IMAGE_MARK, tower.framing)
        self._tower, self._tokenizer, self._limit = tower, tokenizer, args.max_images
        self._urls = UrlReader(
            args.allowed_media_domains or (), args.allowed_local_media_path, args.image_fetch_seconds
        )
        self._placer = Placer(tower, tokenizer)
        self._fetchers = ThreadPoolExecutor(MAX_FETCHES, "tonnage-fetch")
        self._checker = ThreadPoolExecutor(1, "tonnage-image")  # holds up no request without images

    def of_chat(self, messages: object) -> list[ImageFile]:
        sources = self._fetched(self._sources(messages), _unleased, time.monotonic())
        return [self._checked(source, "messages", _unleased) for source in sources]

    @contextlib.asynccontextmanager
    async def holding(self, messages: object, reserve: Reserve) -> AsyncIterator[list[ImageFile]]:
        sources, run = self._sources(messages), asyncio.get_running_loop().run_in_executor
        with _growing_lease(reserve) as hold:
            if not all(map(is_inline, sources)):
                sources = await run(self._fetchers, self._fetched, sources, hold, time.monotonic())
            yield [await run(self._checker, self._checked, source, "messages", hold) for source in sources]

    def inline_chars(self, messages: object) -> int:
        urls = (source for source in image_sources(messages) if isinstance(source, str))
        return sum(len(url) for url in urls if is_inline(url) and url.isascii())

    def place(
        self,
        text: str | None,
        tokens: "array[int] | None",
        given: Sequence[object],
        add_special_tokens: bool,
        encode: Callable[[str], Sequence[int]],
        most_tokens: int,
    ) -> tuple[str | None, "array[int]", list[PlacedImage]]:
        self._require_count(len(given), "multi_modal_data")
        placer = self._placer
        images = [each if isinstance(each, ImageFile) else self._checked(each, "multi_modal_data") for each in given]
        if tokens is None:
            pieces = placer.in_text(text or "", images, encode, add_special_tokens)
        elif self._tower.token in tokens:
            pieces = placer.in_tokens(tokens, images)
        else:  # Phi-3's placeholders are ordinary text
            pieces = placer.in_text(self._tokenizer.decode(tokens.tolist()), images, encode, False)
        return text and placer.shown(text), *placer.joined(pieces, most_tokens)

    def _sources(self, messages: object) -> list[object]:
        sources = list(image_sources(messages))
        self._require_count(len(sources), "messages")
        if any(isinstance(source, int | float | list | Mapping | None) for source in sources):
            raise InputError(
                'an image part must look like {"type": "image_url", "image_url": {"url": "..."}}', "messages"
            )
        return sources

    def _require_count(self, count: int, param: str) -> None:
        if count > self._limit:
            raise InputError(f"the prompt has {count} images, and --limit-mm-per-prompt allows {self._limit}", param)

    def _fetched(self, sources: list[object], hold: Hold, arrival: float) -> list[object]:
        if (now := time.monotonic()) - arrival > self._urls.seconds:
            raise OverloadedError("too many images are being fetched; try again shortly")
        deadline = now + self._urls.seconds
        with _blaming("messages"):
            return [each if is_inline(each) else self._urls.read(str(each), deadline, hold) for each in sources]

    def _checked(self, image: object, param: str, hold: Hold | None = None) -> ImageFile:
        """With `hold`, the image may be a data: URL."""
        from tonnage.vision.pictures import checked

        with _blaming(param):
            if hold and isinstance(image, str):
                image = self._urls.read(image, 0, hold)
            return checked(image, self._tower.max_pixels)


def _require_packages(name: str) -> None:
    require_extra("vision", f"reading images with {name}", otherwise=_TEXT_ALONE)
    version = importlib.metadata.version("transformers")
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_TRANSFORMERS:
        raise InputError(
            f"transformers {version} is too old for images: run `pip install -U transformers`, or {_TEXT_ALONE}"
        )


def _unleased(size_bytes: int) -> None:
    """The memory is the caller's."""


@contextlib.contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.param = param
        raise


@contextlib.contextmanager
def _growing_lease(reserve: Reserve) -> Iterator[Hold]:
    """A worker may outlive the block, if its request is cancelled. Its next call then ends it."""
    lease, lock, ended = reserve.lease(0), threading.Lock(), False

    def hold(more_bytes: int) -> None:
        with lock:
            if ended:
                raise InputError("the request has ended")
            lease.resize(lease.amount + more_bytes, "messages")

    try:
        yield hold
    finally:
        with lock:
            ended = True
            lease.release()
