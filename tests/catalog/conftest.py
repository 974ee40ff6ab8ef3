import pytest

from service.store.folder import Folder


class Site:
    """One store, and the replicas on it."""

    def __init__(self, start_server, settings, open_backend):
        self._start_server = start_server
        self._settings = settings
        self.open = open_backend

    def start(self, *arguments, **settings):
        return self._start_server(*arguments, **self._settings() | settings)


@pytest.fixture
def in_folder(start_server, tmp_path):
    return Site(start_server, dict, lambda: Folder(str(tmp_path / "store")))


@pytest.fixture
def in_bucket(s3, start_server):
    return Site(start_server, s3.settings, s3.open)


@pytest.fixture(params=["in_folder", "in_bucket"])
def site(request):
    return request.getfixturevalue(request.param)
