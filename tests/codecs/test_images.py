"""Odd and bad image files. tests/libraries compares the pixels with those of transformers."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from service.codecs.images import MOST_JPEG_SCANS, MOST_READS, count_pixels, prepare
from service.core.errors import Invalid, ServiceError, TooLarge
from service.schemas.preprocessing import read_preprocessor
from tests.support.pictures import files, oriented, picture, saved

# pytest resets the filter that the server sets.
pytestmark = pytest.mark.filterwarnings("ignore:::PIL.*")

PICTURE = picture(9, 6)
JPEG = saved(PICTURE, "JPEG")


def steps(**options):
    return read_preprocessor({"image_processor_type": "ViTImageProcessor", **options})


def bytes_of(data):
    """The decoded picture as [height, width, channels], if it has the size of PICTURE."""
    return prepare(data, steps(size=[6, 9], do_rescale=False, do_normalize=False)).transpose(1, 2, 0)


def png_header(width, height):
    """A PNG that declares this size, and has the pixels of a far smaller one."""
    small, chunk = saved(PICTURE), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return small[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + small[33:]


@pytest.mark.parametrize(("form", "options"), [("PNG", {}), ("WEBP", {"lossless": True})])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, 1), (8, 3)])
def test_a_rotated_file_is_turned_upright(form, options, orientation, turns):
    stored = Image.fromarray(np.rot90(np.asarray(PICTURE), turns))
    np.testing.assert_array_equal(bytes_of(saved(stored, form, exif=oriented(orientation), **options)), PICTURE)


def test_16_bit_grey_is_scaled_and_not_clipped():
    grey = np.asarray(PICTURE)[..., 0]
    found = bytes_of(saved(Image.fromarray(grey.astype(np.uint16) * 257)))
    np.testing.assert_array_equal(found, np.stack([grey] * 3, axis=2))


@pytest.mark.parametrize("form", ["GIF", "BMP", "TIFF", "PDF", "EPS", "ICO"])
def test_other_formats_are_refused(form):
    with pytest.raises(Invalid, match="not a JPEG, PNG or WebP"):
        count_pixels(saved(picture(32, 32), form), steps())


@pytest.mark.parametrize("name", ["plain.jpg", "progressive.jpg", "plain.png", "plain.webp"])
def test_a_file_that_is_cut_short_is_refused(name):
    data = files()[name]
    for length in (len(data) // 2, len(data) - 100):
        with pytest.raises(Invalid, match="cut short"):
            prepare(data[:length], steps())


def test_a_damaged_file_is_read_or_refused():
    random, options = np.random.default_rng(0), steps(size=8)
    for form in ("JPEG", "PNG", "WEBP"):
        whole = np.frombuffer(saved(PICTURE, form, exif=oriented(6)), np.uint8)
        for _ in range(200):
            data = whole.copy()
            data[random.integers(0, min(len(data), 200), 2)] = random.integers(0, 256, 2)
            try:
                outcome = prepare(data.tobytes(), options).shape
            except ServiceError as error:
                outcome = error.code
            assert outcome in ((3, 8, 8), "invalid_image", "image_too_large")


@pytest.mark.parametrize("read", [count_pixels, prepare])
@pytest.mark.parametrize(
    ("size", "cause"),
    [((8001, 8000), "pixels"), ((12_000, 12_000), "pixels"), ((2**31 - 1,) * 2, "pixels"), ((1, 201), "200 to 1")],
)
def test_the_declared_size_is_limited(read, size, cause):
    with pytest.raises(TooLarge, match=cause):
        read(png_header(*size), steps())


def test_the_limit_counts_the_resized_picture():
    def cropping(side):
        return steps(size={"shortest_edge": side}, do_center_crop=True)

    assert count_pixels(png_header(8000, 8000), cropping(256)) == 64_000_000
    assert count_pixels(png_header(200, 1), cropping(256)) == 200 * 256 * 256
    with pytest.raises(TooLarge, match="pixels"):
        count_pixels(png_header(200, 1), cropping(1024))


def test_scans_and_segments_are_limited():
    progressive = saved(PICTURE, "JPEG", progressive=True)
    scan = progressive[progressive.rindex(b"\xff\xda") : -2]
    with pytest.raises(TooLarge, match="scans"):
        count_pixels(progressive[:-2] + scan * MOST_JPEG_SCANS + progressive[-2:], steps())
    with pytest.raises(TooLarge, match="segments"):
        count_pixels(JPEG[:2] + b"\xff\xfe\x00\x02" * MOST_READS + JPEG[2:], steps())


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"image_processor_type": "DonutImageProcessor"}, "DonutImageProcessor"),
        ({"image_processor_type": None, "feature_extractor_type": "DetrFeatureExtractor"}, "DetrFeatureExtractor"),
        ({"image_processor_type": None}, "image_processor_type"),
        ({"do_pad": True}, "do_pad"),
        ({"do_flip_channel_order": True}, "do_flip_channel_order"),
        ({"auto_map": {"AutoImageProcessor": "own.Processor"}}, "auto_map"),
        ({"size": {"shortest_edge": 224, "longest_edge": 400}}, "longest_edge"),
        ({"size": {"shortest_edge": 224}}, "different sizes"),
        ({"do_resize": None}, "different sizes"),
        ({"size": 100_000}, "`size`"),
        ({"do_center_crop": True, "crop_size": {"shortest_edge": 8}}, "crop_size"),
        ({"resample": 9}, "resample"),
        ({"image_mean": [0.5]}, "image_mean"),
        ({"image_std": [1, 0, 1]}, "image_std"),
    ],
)
def test_an_unsupported_step_is_refused_by_name(options, named):
    with pytest.raises(Invalid, match=named):
        steps(**options)


def test_older_and_newer_spellings_of_a_class_are_the_same():
    documents = [{"feature_extractor_type": "ViTFeatureExtractor"}, {"image_processor_type": "ViTImageProcessorFast"}]
    assert {*map(read_preprocessor, documents), read_preprocessor({"do_pad": False}, "swin")} == {steps()}
