"""Image decoding, from a file to upright RGB pixels. A process decodes one at a time, as the plan allows for one."""

import contextlib
import hashlib
import io
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from tonnage.core.errors import InputError
from tonnage.core.process import return_free_memory
from tonnage.core.sizes import format_bytes
from tonnage.spec.image_tower import Size, max_file_bytes
from tonnage.vision.placing import ImageFile

T = TypeVar("T")

# Pillow reads dozens more, some with other programs, or in memory that their size does not bound.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_WEBP_COST = 2  # its decoder holds so many copies that a pixel counts twice
_MAX_SIDE = 2**15  # scaling takes memory for each pixel of a side
_ON_ITS_SIDE = (5, 6, 7, 8)  # the EXIF orientations that swap width and height

_decoding = threading.Lock()


def checked(image: object, max_pixels: int) -> ImageFile:
    """A file's bytes, once they have decoded; or a PIL image or an array of pixels, as a lossless file."""
    with _one_at_a_time():
        if isinstance(image, bytes | bytearray | memoryview):
            data = bytes(image)
            size = _upright_size(_decoded(data, max_pixels))
        else:
            data, size = _saved(image, max_pixels)
    if len(data) > (most := max_file_bytes(max_pixels)):
        raise InputError(f"the image's file is over the limit of {format_bytes(most)}: scale it down", "image")
    return ImageFile(data, hashlib.sha256(data).digest(), size)


def with_pixels(data: bytes, max_pixels: int, use: Callable[[Image.Image], T]) -> T:
    """`use` must not keep the picture."""
    with _one_at_a_time():
        return use(_upright_rgb(_decoded(data, max_pixels)))


@contextlib.contextmanager
def _one_at_a_time() -> Iterator[None]:
    with _decoding:
        try:
            yield
        except Exception as error:  # a damaged file can raise nearly anything
            traceback.clear_frames(error.__traceback__)  # they hold pixels
            raise InputError(_reason(error), "image") from None
        finally:
            return_free_memory()


def _reason(error: Exception) -> str:
    match error:
        case InputError():
            return str(error)
        case UnidentifiedImageError():
            return "the image is not a PNG, JPEG, WebP, GIF or BMP file"
        case Image.DecompressionBombError():
            return "the image has too many pixels: scale it down"
    return f"the image cannot be decoded: {error!s:.200}"


def _decoded(data: bytes, max_pixels: int) -> Image.Image:
    """An animation's first frame."""
    picture = Image.open(io.BytesIO(data), formats=_FORMATS)
    _require_size(picture, max_pixels // _WEBP_COST if picture.format == "WEBP" else max_pixels)
    picture.load()
    return picture


def _saved(image: object, max_pixels: int) -> tuple[bytes, Size]:
    if isinstance(image, np.ndarray) and image.dtype == np.uint8:
        image = Image.fromarray(image)
    if not isinstance(image, Image.Image):
        raise InputError(f"an image is a PIL image, an array of uint8 or a file's bytes, not {type(image).__name__}")
    _require_size(image, max_pixels)
    picture, file = _upright_rgb(_safe_to_turn(image)), io.BytesIO()
    picture.save(file, "PNG", compress_level=1, icc_profile=None)
    return file.getvalue(), Size(*picture.size)


def _require_size(picture: Image.Image, max_pixels: int) -> None:
    width, height = picture.size
    if not 1 <= min(width, height) <= max(width, height) <= _MAX_SIDE:
        raise InputError(f"the image is {width} x {height} pixels, and a side must be from 1 to {_MAX_SIDE:,}")
    if width * height > max_pixels:
        raise InputError(
            f"the image is {width} x {height} pixels, and the limit for its format is {max_pixels:,}: "
            "scale it down, or raise --max-image-pixels"
        )


def _orientation(picture: Image.Image) -> object:
    """As EXIF numbers it: 1 is upright."""
    with contextlib.suppress(Exception):  # viewers show an image whose metadata is damaged
        return picture.getexif().get(ExifTags.Base.Orientation, 1)
    return 1


def _safe_to_turn(picture: Image.Image) -> Image.Image:
    """The caller's picture if it is upright, or else a copy."""
    picture.load()
    orientation = _orientation(picture)
    if orientation == 1:
        return picture
    copy = picture.copy()
    copy.getexif()[ExifTags.Base.Orientation] = orientation  # a copy has only the tags that were read from a file
    return copy


def _upright_size(picture: Image.Image) -> Size:
    return Size(picture.height, picture.width) if _orientation(picture) in _ON_ITS_SIDE else Size(*picture.size)


def _upright_rgb(picture: Image.Image) -> Image.Image:
    """What is transparent shows white, as in vLLM and transformers. Each step frees the pixels of the last.

    A picture that is not upright is changed in place.
    """
    picture.load()
    with contextlib.suppress(Exception):  # damaged metadata; if only rewriting it fails, the pixels are turned by then
        ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode.startswith(("I", "F")):
        picture = _in_8_bits(picture)
    if picture.has_transparency_data:
        if picture.mode != "RGBA":
            picture = picture.convert("RGBA")
        page = Image.new("RGB", picture.size, "white")
        page.paste(picture, mask=picture)
        picture = page
    elif picture.mode != "RGB":
        picture = picture.convert("RGB")
    return picture


def _in_8_bits(grey: Image.Image) -> Image.Image:
    """Pillow would clip every value at 255. A wide mode may hold narrow levels, so the brightest tells the depth."""
    values = np.asarray(grey)
    brightest = np.fmax.reduce(values, axis=None)
    if grey.mode == "F" and brightest <= 1:
        white = 1
    else:
        white = next((most for most in (2**8 - 1, 2**16 - 1) if brightest <= most), 2**31 - 1)
    levels = np.empty(values.shape, np.uint8)
    for row, into in zip(values, levels, strict=True):  # a copy in floats would be outside the plan
        into[:] = np.nan_to_num(row * (255 / white)).clip(0, 255).round()
    if (clear := grey.info.get("transparency")) is not None:
        levels[values == clear] = 255
    return Image.fromarray(levels)
