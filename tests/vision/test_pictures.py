import io
import random

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from tests.support.tiny_vision import file_of, picture
from tonnage.core.errors import InputError
from tonnage.vision.pictures import checked, with_pixels

MOST = 10_000
ORANGE, WHITE = (240, 128, 16), (255, 255, 255)


def pixels(image):
    """As the tower gets them; the image loader must have found the same size."""
    file = checked(image, MOST)
    values = with_pixels(file.data, MOST, np.array)
    assert values.shape == (file.size.height, file.size.width, 3)
    return values


def plain(mode="RGB", colour=ORANGE):
    return Image.new(mode, (16, 8), colour)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_an_image_is_turned_as_its_exif_says(kind):
    for orientation in range(10):
        (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
        data = file_of(picture(12, 7), kind, exif=exif)
        expected = np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
        assert np.array_equal(pixels(data), expected) and np.array_equal(pixels(Image.open(io.BytesIO(data))), expected)


def test_a_callers_picture_is_turned_but_not_changed():
    image = picture(12, 7)
    image.getexif()[ExifTags.Base.Orientation] = 6
    before = np.array(image)
    assert np.array_equal(pixels(image), np.rot90(before, -1))
    assert np.array_equal(np.array(image), before) and image.getexif()[ExifTags.Base.Orientation] == 6


@pytest.mark.parametrize(
    ("image", "kind", "settings", "expected"),
    [
        (plain("RGBA", (0, 0, 0, 0)), "PNG", {}, WHITE),
        (plain("RGBA", (0, 255, 0, 128)), "WEBP", {"lossless": True}, (127, 255, 127)),
        (plain("LA", (0, 128)), "PNG", {}, (127,) * 3),
        (plain(), "PNG", {"transparency": ORANGE}, WHITE),
        (plain().quantize(), "PNG", {}, ORANGE),
        (plain().quantize(), "GIF", {"transparency": 0}, WHITE),
        (plain().convert("CMYK"), "JPEG", {"quality": 100}, ORANGE),
        (plain("I;16", 0x4000), "PNG", {}, (64,) * 3),
        (plain("I;16", 0x4000), "PNG", {"transparency": 0x4000}, WHITE),
        (plain("1", 1), "BMP", {}, WHITE),
        (plain(), "JPEG", {"quality": 100, "exif": b"Exif\0\0damaged"}, ORANGE),
        *(
            (
                plain(),
                kind,
                {"save_all": True, "append_images": [plain(colour="blue")], "lossless": True, "quality": 100},
                ORANGE,
            )
            for kind in ("GIF", "PNG", "WEBP", "MPO")
        ),
    ],
)
def test_each_kind_of_file_shows_the_colour_that_a_viewer_does(image, kind, settings, expected):
    data = file_of(image, kind, **settings)
    for given in (data, Image.open(io.BytesIO(data))):
        assert np.abs(pixels(given) - np.array(expected)).max() <= 1


@pytest.mark.parametrize(
    ("dtype", "white"), [(np.int32, 255), (np.int32, 65535), (np.uint16, 255), (np.float32, 1), (np.float32, 255)]
)
def test_a_wide_grey_image_keeps_its_levels_whatever_their_range(dtype, white):
    levels = np.arange(256).reshape(16, 16)
    assert np.array_equal(pixels(Image.fromarray((levels * white / 255).astype(dtype)))[..., 0], levels)


@pytest.mark.parametrize(
    ("given", "why"),
    [
        (b"", "not a PNG, JPEG"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "not a PNG, JPEG"),
        (file_of(plain(), "EPS"), "not a PNG, JPEG"),
        (file_of(picture(50, 50))[:-200], "cannot be decoded"),
        (file_of(Image.new("1", (101, 100)))[:60], "101 x 100 pixels.*--max-image-pixels"),
        (file_of(Image.new("L", (80, 80)), "WEBP"), "limit for its format is 5,000"),
        (Image.new("1", (40_000, 1)), "a side must be"),
        (Image.new("RGB", (0, 5)), "a side must be"),
        (np.zeros((4, 4, 3)), "an array of uint8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_ordinary_image_is_refused(given, why):
    with pytest.raises(InputError, match=why):
        checked(given, MOST)


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_is_refused_at_intake_or_decodes_later_too():
    draw, refused = random.Random(0), 0
    for kind in ("PNG", "JPEG", "WEBP", "GIF", "BMP") * 40:
        data = bytearray(file_of(picture(20, 10), kind))
        data[draw.randrange(min(len(data), 200))] = draw.randrange(256)
        try:
            checked(data, MOST)
        except InputError:
            refused += 1
        else:
            pixels(data)
    assert 0 < refused < 200
