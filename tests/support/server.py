"""A real server process on a free loopback port."""

import json
import os
import signal
import ssl
import sys
import time
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support import forking

ROOT = Path(__file__).parents[2]
ORTSERVE = (sys.executable, "-m", "service")
PATIENCE_SECONDS = 120
ALLOW_SOFTWARE = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"
# Without a context of its own, each client would read all the public certificates.
_TRUSTING_NOBODY = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def clean_environment(**extra):
    """A software driver is only for the processes that ask for it."""
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("ORTSERVE_", ALLOW_SOFTWARE))
    }
    return inherited | {"PYTHONPATH": str(ROOT)} | extra


def wait_until(condition, what):
    """Polls for something that another process does. The limit only turns a hang into a failure."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def is_running(pid):
    """A process keeps its sockets until its last thread has ended."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False
    return "State:\tZ" not in status or "Threads:\t1\n" not in status


class Server:
    """Settings are given as keywords. `folder` holds the log and, unless another is given, the store."""

    def __init__(self, folder, *arguments, command=ORTSERVE, wait_ready=True, environment=None, **settings):
        folder.mkdir(parents=True, exist_ok=True)
        self.store = Path(settings.setdefault("store", folder / "store"))
        settings.setdefault("drain_delay_s", 0)
        self._log = folder / f"server-{time.monotonic_ns()}.log"
        variables = {f"ORTSERVE_{name.upper()}": str(value) for name, value in settings.items()}
        with self._log.open("wb") as log:
            self.process = forking.start(
                [*command, "serve", "--port", "0", *map(str, arguments)],
                env=clean_environment(**variables, **(environment or {})),
                cwd=folder,
                stdout=log.fileno(),
                stderr=log.fileno(),
            )
        try:
            (listening,) = wait_until(lambda: self._events_while_alive("listening"), "the server to listen")
            if wait_ready:
                wait_until(lambda: self._events_while_alive("ready"), "the server to load its models")
        except BaseException:
            self.process.kill()
            raise
        self.url = listening["url"]
        self.grpc_address = listening.get("grpc")
        self.port = int(self.url.rpartition(":")[2])
        # httpx can close an expired connection just as another thread begins to use it.
        limits = httpx.Limits(max_connections=256, keepalive_expiry=60)
        self.http = httpx.Client(
            base_url=self.url, timeout=PATIENCE_SECONDS, trust_env=False, limits=limits, verify=_TRUSTING_NOBODY
        )

    @property
    def log(self):
        return self._log.read_text()

    @property
    def worker_pid(self):
        """Of the worker that was last ready. `process` is the supervisor."""
        return self.events("worker ready")[-1]["pid"]

    def events(self, name):
        lines = (json.loads(line) for line in self.log.split("\n")[:-1] if line.startswith("{"))
        return [line for line in lines if line["event"] == name]

    def _events_while_alive(self, name):
        assert self.process.poll() is None, self.log
        return self.events(name)

    def upload(self, name, model, **query):
        """The reply to an upload of ONNX text, bytes or a ModelProto."""
        content = model if isinstance(model, str | bytes) else model.SerializeToString()
        return self.http.post(f"/models/{name}", content=content, params=query)

    def publish(self, name, model, **query):
        """The description of a new version."""
        reply = self.upload(name, model, **query)
        assert reply.status_code == 201, reply.text
        return reply.json()

    def edit(self, ref, *edits, **options):
        return self.http.post(f"/models/{ref}/edit", content=json.dumps({"edits": edits, **options}))

    def edited(self, ref, *edits, **options):
        """The description of the new version."""
        reply = self.edit(ref, *edits, **options)
        assert reply.status_code == 201, reply.text
        return reply.json()

    def predict(self, model, inputs, **fields):
        # Python's own encoder, which writes the NaN and Infinity tokens as real clients do.
        return self.http.post("/predict", content=json.dumps({"model": model, "inputs": inputs, **fields}))

    def outputs(self, model, inputs, **fields):
        reply = self.predict(model, inputs, **fields)
        assert reply.status_code == 200, reply.text
        return reply.json()["outputs"]

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        wanted = {key: str(value) for key, value in labels.items()}.items()
        samples = (sample for family in families for sample in family.samples)
        return sum(sample.value for sample in samples if sample.name == name and wanted <= sample.labels.items())

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        try:
            return self.process.wait(PATIENCE_SECONDS)
        finally:
            self.process.kill()
            self.http.close()


def own_error(path, document):
    """An error of any route in the server's own form. OpenAI's routes must have OpenAI's."""
    if not path.startswith(("/v1/embeddings", "/v1/models")):
        return document
    assert (document.keys(), document["error"].keys()) == ({"error"}, {"message", "type", "param", "code"})
    return {"error": document["error"]["message"], "code": document["error"]["code"]}


def refusal(reply, status, code):
    """Checks the form of an error, and gives its message."""
    assert (reply.status_code, reply.json().get("code")) == (status, code), reply.text
    assert reply.headers["content-type"] == "application/json"
    assert reply.json().keys() == {"error", "code"}
    return reply.json()["error"]
