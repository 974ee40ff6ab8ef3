"""Without an admin key, only the server's own user administers it, and only by calling it directly."""

import contextlib
import os
import shutil
import socket
import struct
import subprocess

import grpc
import httpx
import pytest

from service.codecs.oip.schema import INFERENCE_SERVICE, message
from service.http import socket_owner
from service.http.socket_owner import is_own_socket
from tests.http.test_access import ADMIN
from tests.support.models import adding
from tests.support.server import Server, refusal, wait_until
from tests.transport.grpc.calls import Calls, refused

NGINX = shutil.which("nginx") or shutil.which("/usr/sbin/nginx")
OTHER_USER = 54_321
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as a second user")
needs_nginx = pytest.mark.skipif(NGINX is None, reason="needs nginx")

NGINX_CONFIG = """
daemon off; pid nginx.pid; {main};
events {{}}
http {{
    access_log off;
    client_body_temp_path temporary; proxy_temp_path temporary;
    fastcgi_temp_path temporary; uwsgi_temp_path temporary; scgi_temp_path temporary;
    server {{ listen unix:http.socket; location / {{ proxy_pass {url}; proxy_http_version {version}; }} }}
    server {{ listen unix:grpc.socket http2; location / {{ grpc_pass {grpc}; }} }}
}}
"""


@pytest.fixture(scope="module", params=["127.0.0.1", "::1"])
def keyless(request, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("keyless"), host=request.param, grpc_port=0)
    server.publish("m", adding(1))
    yield server
    assert server.http.get("/models/m/file").text == adding(1)
    server.stop()
    assert '"traceback"' not in server.log


@contextlib.contextmanager
def nginx(server, folder, main, version):
    text = NGINX_CONFIG.format(main=main, url=server.url, grpc=server.grpc_address, version=version)
    (folder / "nginx.conf").write_text(text)
    with subprocess.Popen([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "nginx.log"], cwd=folder) as process:
        try:
            wait_until(lambda: process.poll() is not None or (folder / "nginx.pid").exists(), "nginx to listen")
            transport = httpx.HTTPTransport(uds=str(folder / "http.socket"))
            with httpx.Client(transport=transport, base_url="http://models.example") as http:
                yield http
        finally:
            process.terminate()


def only_predicts(http, why):
    for method, path in ADMIN:
        assert why in refusal(http.request(method, path), 403, "admin_required")
    assert http.post("/predict", json={"model": "m", "inputs": [1]}).json()["outputs"] == {"y": [2]}
    assert http.get("/models/m").is_success


def socket_of(user, family):
    own = os.geteuid()
    os.seteuid(user)
    try:
        return socket.socket(family)
    finally:
        os.seteuid(own)


@needs_nginx
def test_a_plain_proxy_of_the_same_user_only_predicts(keyless, tmp_path):
    with nginx(keyless, tmp_path, "master_process off", "1.0") as http:
        only_predicts(http, "HTTP/1.0")


@needs_nginx
@needs_root
def test_another_user_only_predicts_over_http_and_grpc(keyless, tmp_path):
    with nginx(keyless, tmp_path, "user daemon", "1.1") as http:
        only_predicts(http, "not that user's")
        with grpc.insecure_channel(f"unix:{tmp_path}/grpc.socket", [("grpc.default_authority", "m")]) as channel:
            for name in ("RepositoryModelLoad", "RepositoryModelUnload"):
                call = channel.unary_unary(f"/{INFERENCE_SERVICE}/{name}")
                request = message(f"{name}Request")(model_name="m").SerializeToString()
                assert "not that user's" in refused("PERMISSION_DENIED", "admin_required", call, request)


def test_the_own_user_administers_over_grpc_unless_a_proxy_shows(keyless):
    with Calls(keyless) as calls:
        calls.call("RepositoryModelLoad", model_name="m")
        forwarded = [("x-forwarded-for", "192.0.2.1")]
        refused("PERMISSION_DENIED", "admin_required", calls.call, "RepositoryModelLoad", forwarded, model_name="m")


@pytest.mark.parametrize("header", ["Via", "X-Real-IP", "X-Envoy-Internal", "CF-Connecting-IP"])
def test_any_header_of_a_proxy_is_named(keyless, header):
    reply = keyless.http.get("/models/m/file", headers={header: "x"})
    assert header.lower() in refusal(reply, 403, "admin_required")


@pytest.fixture(params=["netlink", "table"])
def lookup(request, monkeypatch):
    """The kernel refuses an unknown protocol as gVisor refuses this one."""
    if request.param == "table":
        monkeypatch.setattr(socket_owner, "_NETLINK_SOCK_DIAG", 31)
    else:
        monkeypatch.setattr(socket_owner, "_from_table", lambda *_: None)


@contextlib.contextmanager
def connection(user, host="127.0.0.1", called=None):
    """The client's socket, the server's, and their addresses as the server sees them."""
    family, client_family = (socket.AF_INET6 if ":" in each else socket.AF_INET for each in (host, called or host))
    with socket.create_server((host, 0), family=family) as listener, socket_of(user, client_family) as client:
        # A port that `connect` chooses may be shared with another program's connection, and one test listens on it.
        client.bind(("", 0))
        client.connect((called or host, listener.getsockname()[1]))
        accepted, address = listener.accept()
        with accepted:
            yield client, accepted, (address[:2], accepted.getsockname()[:2])


@needs_root
@pytest.mark.parametrize("hosts", [["127.0.0.1"], ["127.0.0.2"], ["::1"], ["127.0.0.1", "::ffff:127.0.0.1"]])
def test_the_owner_is_that_of_the_calling_end(lookup, hosts):
    for user in (0, OTHER_USER):
        with connection(user, *hosts) as (_, _, ends):
            assert is_own_socket(*ends) == (user == 0)


@needs_root
def test_a_closed_socket_is_not_taken_for_roots(lookup):
    with connection(OTHER_USER) as (client, accepted, ends):
        client.close()
        assert not is_own_socket(*ends)
        # Now it is in TIME_WAIT, where the kernel gives 0 for its user.
        accepted.close()
        assert not is_own_socket(*ends)


def test_a_listener_on_the_port_of_a_broken_connection_is_not_its_owner(lookup):
    with connection(os.geteuid()) as (client, _, ends):
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        client.close()
        with socket.create_server(ends[0]):
            assert not is_own_socket(*ends)
