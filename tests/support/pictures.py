"""Image files of the kinds that cameras, scanners and editors write."""

from functools import cache
from io import BytesIO

import numpy as np
from PIL import ExifTags, Image


def picture(width, height, seed=0):
    """Patches of colour with fine grain, so that a shift of one pixel or another filter shows."""
    random = np.random.default_rng(seed)
    patches = Image.fromarray(random.integers(0, 256, (5, 7, 3), np.uint8)).resize((width, height))
    grain = random.integers(-20, 20, (height, width, 3))
    return Image.fromarray((np.asarray(patches) + grain).clip(0, 255).astype(np.uint8))


def saved(image, form="PNG", **options):
    file = BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def oriented(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


@cache
def files():
    wide, tall = picture(331, 250), picture(241, 403, seed=1)
    transparent = tall.convert("RGBA")
    transparent.putalpha(picture(*tall.size, seed=2).convert("L"))
    frames = {"save_all": True, "append_images": [picture(*wide.size, seed=3)]}
    return {
        "plain.jpg": saved(wide, "JPEG"),
        "progressive.jpg": saved(tall, "JPEG", progressive=True),
        "large.jpg": saved(picture(1600, 1201, seed=4), "JPEG"),
        "grey.jpg": saved(wide.convert("L"), "JPEG"),
        "cmyk.jpg": saved(tall.convert("CMYK"), "JPEG"),
        "stereo.jpg": saved(wide, "MPO", **frames),
        **{f"orientation-{each}.jpg": saved(wide, "JPEG", exif=oriented(each)) for each in range(2, 9)},
        "plain.png": saved(tall),
        "rotated.png": saved(tall, exif=oriented(6)),
        "black-and-white.png": saved(wide.convert("1")),
        "palette.png": saved(wide.quantize(16)),
        "transparent-palette.png": saved(transparent.quantize(16)),
        "transparent.png": saved(transparent),
        "transparent-grey.png": saved(transparent.convert("LA")),
        "animated.png": saved(wide, **frames),
        "one-pixel.png": saved(picture(1, 1)),
        "strip.png": saved(picture(300, 7)),
        "plain.webp": saved(wide, "WEBP"),
        "rotated.webp": saved(wide, "WEBP", exif=oriented(8)),
        "transparent.webp": saved(transparent, "WEBP", lossless=True, method=0),
        "animated.webp": saved(wide, "WEBP", **frames),
    }
