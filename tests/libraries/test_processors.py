"""Each supported image processor gives the same pixels as transformers' own."""

import json

import numpy as np
import pytest

from service.codecs.images import prepare
from service.core.errors import Invalid
from service.schemas.preprocessing import MODEL_TYPES, PROCESSORS, read_preprocessor
from tests.libraries.cases import PROCESSOR_OPTIONS, PROCESSOR_PICTURES
from tests.support import pictures

pytestmark = pytest.mark.installs


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("options", range(len(PROCESSOR_OPTIONS)))
def test_the_pixels_are_the_librarys(reference, processor, options):
    document = PROCESSOR_OPTIONS[options] | {"image_processor_type": f"{processor}ImageProcessor"}
    with np.load(reference.answers / "pixels.npz") as pixels:
        expected = pixels.get(f"{processor}-{options}")
    if expected is None:
        with pytest.raises(Invalid, match="`size`"):
            read_preprocessor(document)
        return
    steps = read_preprocessor(document)
    found = np.stack([prepare(pictures.saved(pictures.picture(*size)), steps) for size in PROCESSOR_PICTURES])
    assert found.shape[1:] == steps.shape
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-5, strict=True)


def test_each_model_type_has_the_librarys_processor(reference):
    expected = json.loads((reference.answers / "processors.json").read_text())
    assert {name: f"{processor}ImageProcessorPil" for name, processor in MODEL_TYPES.items()} == expected
