import json

import numpy as np
import pytest

from service.codecs.outputs import encode_json


@pytest.mark.parametrize("letters", [0, 3, 5000])
def test_a_nan_is_found_at_any_place_of_a_long_answer(letters):
    for place in (0, 1, 2500, 4999):
        scores = np.ones(5000, np.float32)
        scores[place] = np.nan
        found = json.loads(encode_json({"model": "u" * letters}, {"y": scores}))["outputs"]["y"]
        assert found == [1] * place + ["NaN"] + [1] * (4999 - place)
