"""Turns the bytes of a JPEG, PNG or WebP file into a model's input. Each error's text follows the image's name."""

import base64
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from io import BytesIO
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from service.codecs.texts import as_items, wrong_item
from service.core.errors import Invalid, ServiceError, TooLarge, without_extra
from service.schemas.preprocessing import ImageSteps

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_IMAGES = 256
MOST_PIXELS = 64_000_000
# Resizing the shorter side of a thin strip makes it huge.
MOST_ASPECT_RATIO = 200
# Each scan of a progressive JPEG is a pass over all its pixels, and may take only a few bytes.
MOST_JPEG_SCANS = 500
# pillow parses segments in Python and keeps many, so millions of empty ones would cost minutes and gigabytes.
MOST_READS = 300_000
_FORMATS = ("JPEG", "PNG", "WEBP")
_START_OF_SCAN = b"\xff\xda"


class _File(BytesIO):
    _reads = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self._reads += 1
        if self._reads > MOST_READS:
            raise TooLarge("image_too_large", "has too many segments; save it again with an image library")
        return super().read(size)


@cache
def require_pillow() -> None:
    try:
        import PIL.Image  # noqa: F401
    except ImportError:
        raise Invalid("missing_extra", without_extra("images need pillow", "images")) from None
    # Its warnings are about callers' files, which must not be able to fill the log.
    warnings.filterwarnings("ignore", module=r"PIL\.")


def read_images(value: object) -> list[bytes]:
    """Reads a request's `images`: one file or a list of them, each as bytes, in base64 or as a data URL."""
    return [_image_bytes(image, index) for index, image in enumerate(as_items(value, "images", MOST_IMAGES))]


def _image_bytes(image: object, index: int) -> bytes:
    if isinstance(image, bytes):
        return image
    if isinstance(image, str):
        text = image.partition(",")[2] if image.startswith("data:") else image
        try:
            return base64.b64decode("".join(text.split()), validate=True)
        except ValueError:
            pass
    raise wrong_item("images", index, "the file's bytes in base64, since the server fetches no URL")


def count_pixels(data: bytes, steps: ImageSteps) -> int:
    """The most pixels that `prepare` will hold in one picture. It checks the limits, and decodes nothing."""
    with _opened(data) as image:
        return _checked_pixels(image, data, steps)


def prepare(data: bytes, steps: ImageSteps) -> NDArray[np.float32]:
    """The model's input for one file, as [channels, height, width]."""
    with _opened(data) as image:
        _checked_pixels(image, data, steps)
        picture = _upright_rgb(image)
    picture = picture.resize(_resized(picture.size, steps), steps.resample)
    for height, width in steps.crops:
        left, top = (picture.width - width) // 2, (picture.height - height) // 2
        picture = picture.crop((left, top, left + width, top + height))
    values = np.asarray(picture).transpose(2, 0, 1).astype(np.float32, order="C")
    values *= np.array(steps.scale, np.float32)[:, None, None]
    values += np.array(steps.shift, np.float32)[:, None, None]
    return values


@contextmanager
def _opened(data: bytes) -> Iterator["Image"]:
    require_pillow()
    from PIL import Image, UnidentifiedImageError

    try:
        yield Image.open(_File(data), formats=_FORMATS)
    except (ServiceError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise _too_many_pixels() from None
    except UnidentifiedImageError:
        raise Invalid(
            "invalid_image", "is not a JPEG, PNG or WebP file, or has a damaged header; send it as one of those"
        ) from None
    # pillow's parsers raise errors of many kinds for a damaged file.
    except Exception:
        raise Invalid("invalid_image", "is damaged or cut short; send the whole file") from None


def _too_many_pixels() -> TooLarge:
    return TooLarge("image_too_large", f"is over the limit of {MOST_PIXELS:,} pixels; scale it down")


def _checked_pixels(image: "Image", data: bytes, steps: ImageSteps) -> int:
    if max(image.size) > MOST_ASPECT_RATIO * min(image.size):
        text = f"is {image.width} by {image.height}, over the limit of {MOST_ASPECT_RATIO} to 1; crop it"
        raise TooLarge("image_too_large", text)
    pixels = max(width * height for width, height in (image.size, _resized(image.size, steps)))
    if pixels > MOST_PIXELS:
        raise _too_many_pixels()
    if image.info.get("progressive") and data.count(_START_OF_SCAN) > MOST_JPEG_SCANS:
        raise TooLarge("image_too_large", f"has over {MOST_JPEG_SCANS} scans; save it as a baseline JPEG")
    return pixels


def _upright_rgb(image: "Image") -> "Image":
    """As transformers' `load_image`: an animation's first frame, with any alpha channel dropped."""
    from PIL import Image, ImageOps

    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "I;16":
        # pillow takes the high byte of 16-bit colours, but clips 16-bit grey, which leaves a white picture.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image if image.mode == "RGB" else image.convert("RGB")


def _resized(size: tuple[int, int], steps: ImageSteps) -> tuple[int, int]:
    """Takes and gives a width and a height, as pillow does."""
    if isinstance(steps.resize, int):
        return steps.resize * size[0] // min(size), steps.resize * size[1] // min(size)
    return steps.resize[::-1] if steps.resize else size
