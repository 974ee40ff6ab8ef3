"""A real S3 server on loopback, and a relay in front of it that counts requests and makes faults."""

import contextlib
import http.client
import json
import shutil
import socket
import subprocess
import tempfile
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from obstore.exceptions import BaseError
from obstore.store import S3Store

from service.core.config import Config
from service.store.bucket import Bucket
from service.store.cache import Cache
from service.store.s3_address import find_address
from tests.support.server import ROOT, wait_until

BUCKET = "models"
KEYS = {"s3_access_key_id": "writer", "s3_secret_access_key": "the-writers-secret"}
READING_KEYS = {"s3_access_key_id": "reader", "s3_secret_access_key": "the-readers-secret"}
_PORTS = [f"{part}.{port}" for part in ("master", "volume", "filer", "s3") for port in ("port", "port.grpc")]


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _identity(keys, actions):
    name, secret = keys.values()
    return {"name": name, "credentials": [{"accessKey": name, "secretKey": secret}], "actions": actions}


class Endpoint:
    """An S3 server on this port, which another process may have started."""

    def __init__(self, port):
        self.port = port

    def takes_objects(self):
        with contextlib.suppress(BaseError, FileNotFoundError):
            # An administrator's first write makes the bucket. Those after it stall for the first 15 seconds.
            return all(self.objects("start").put(uuid.uuid4().hex, b"x", mode="create") for _ in range(3))

    def objects(self, prefix):
        """For looking behind the server's back."""
        endpoint = f"http://127.0.0.1:{self.port}"
        keys = {name.removeprefix("s3_"): value for name, value in KEYS.items()}
        return S3Store(
            BUCKET,
            prefix=prefix,
            config={"endpoint": endpoint, "aws_endpoint_url_s3": endpoint, "region": "us-east-1", **keys},
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )


class Seaweed(Endpoint):
    def __init__(self, weed, folder, wait=True):
        identities = [_identity(KEYS, ["Admin", "Read", "Write", "List"]), _identity(READING_KEYS, ["Read", "List"])]
        (folder / "s3.json").write_text(json.dumps({"identities": identities}))
        ports = dict(zip(_PORTS, _free_ports(len(_PORTS)), strict=True))
        super().__init__(ports["s3.port"])
        self._ports = ports.values()
        flags = ports | {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "s3.ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 32,
            "volume.minFreeSpace": "100MiB",
            "s3": "true",
            "s3.config": folder / "s3.json",
            "s3.port.iceberg": 0,
        }
        log = folder / "weed.log"
        with log.open("wb") as file:
            command = [weed, "server", *(f"-{name}={value}" for name, value in flags.items())]
            self.process = subprocess.Popen(command, cwd=folder, stdout=file, stderr=file)

        def is_up():
            assert self.process.poll() is None, log.read_text()
            return self.takes_objects()

        try:
            if wait:
                wait_until(is_up, "seaweedfs to start")
        except BaseException:
            self.stop()
            raise

    def stop(self):
        self.process.kill()
        self.process.wait()
        for port in self._ports:
            for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                leftover.unlink()


class Relay(ThreadingHTTPServer):
    """`intercept(method, path, forward)` gives the status, headers and body of a reply, or None to hang up."""

    request_queue_size = 256

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Relaying)
        self.target = port
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.mend()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def mend(self):
        self.intercept = lambda method, path, forward: forward()

    def handle_error(self, request, client_address):
        """Clients hang up, and are killed."""


class _Relaying(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))

        def forward():
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.target)) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                reply = connection.getresponse()
                return reply.status, dict(reply.getheaders()), reply.read()

        self.server.requests.append((self.command, self.path))
        if (reply := self.server.intercept(self.command, self.path, forward)) is None:
            self.close_connection = True
            return
        status, headers, content = reply
        headers.pop("Transfer-Encoding", None)
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(content)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"


def slow_down(method):
    return 503, {}, b"" if method == "HEAD" else SLOW_DOWN


class Place:
    """A prefix of one test's own, reached through a relay."""

    def __init__(self, seaweed, folder):
        prefix = f"team/{uuid.uuid4().hex}"
        self.objects = seaweed.objects(prefix)
        self.relay = Relay(seaweed.port)
        self._folder = folder
        self._settings = {"store": f"s3://{BUCKET}/{prefix}", "s3_endpoint": self.relay.url, **KEYS}

    def settings(self, **more):
        """For one more replica, with a cache of its own as on another host."""
        return self._settings | {"cache_dir": self._folder / f"cache-{uuid.uuid4().hex}"} | more

    def open(self, cache_bytes=2**30, **more):
        config = Config(**self.settings(**more))
        return Bucket(find_address(config, {}), Cache(config.cache_dir, cache_bytes), config.read_only)

    def close(self):
        self.relay.shutdown()
        self.relay.server_close()

    def names(self, folder):
        return {each["path"].rpartition("/")[2] for each in self.objects.list(folder).collect()}


def find_weed():
    return shutil.which("weed") or shutil.which("weed", path=ROOT / "build/seaweedfs/bin")


_SHARED = pytest.StashKey[Seaweed]()


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    """xdist's workers share one server, which starts while they collect the tests."""
    config = node.config
    if _SHARED not in config.stash and (weed := find_weed()):
        folder = tempfile.TemporaryDirectory(prefix="seaweed-")
        config.add_cleanup(folder.cleanup)
        config.stash[_SHARED] = Seaweed(weed, Path(folder.name), wait=False)
        config.add_cleanup(config.stash[_SHARED].stop)
    if _SHARED in config.stash:
        node.workerinput["s3_port"] = config.stash[_SHARED].port


@pytest.fixture(scope="session")
def seaweed(request, tmp_path_factory):
    if port := getattr(request.config, "workerinput", {}).get("s3_port"):
        wait_until(Endpoint(port).takes_objects, "seaweedfs to start")
        yield Endpoint(port)
        return
    if (weed := find_weed()) is None:
        pytest.skip("needs seaweedfs: micromamba create -p ./build/seaweedfs -c conda-forge seaweedfs")
    server = Seaweed(weed, tmp_path_factory.mktemp("seaweed"))
    yield server
    server.stop()


@pytest.fixture
def s3(seaweed, tmp_path):
    place = Place(seaweed, tmp_path)
    yield place
    place.close()
