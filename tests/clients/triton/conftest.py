import pytest

from tests.clients.triton.calling import KINDS, Client


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def client(kind, server):
    with Client(kind, server) as opened:
        yield opened


@pytest.fixture(params=["http", "http.aio"])
def http_client(request, server):
    with Client(request.param, server) as opened:
        yield opened
