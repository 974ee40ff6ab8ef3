import pytest

from tests.models.ensemble.models import Models


@pytest.fixture
def models(tmp_path):
    return Models(tmp_path)
