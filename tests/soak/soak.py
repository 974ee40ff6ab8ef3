"""Checked requests, beside all that happens to servers in production."""

import contextlib
import hashlib
import http.client
import itertools
import json
import random
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from tests.soak.cluster import KEY, Cluster
from tests.soak.files import ROWS, Files
from tests.soak.hostile import HOSTILE
from tests.support.server import wait_until

_CALLERS = 12
_VERSIONS_KEPT = 5
# Memory can only be followed in processes that stay, so restarts and kills take only this first share of the time.
_DISRUPTED_SHARE = 0.4
_WARM_UP_SHARE = 0.1


class Soak:
    def __init__(self, folder, seconds):
        self._folder, self._seconds = folder, seconds
        self._files, self._numbers = Files(), itertools.count(1)
        self._done, self._lock = threading.Event(), threading.Lock()
        self.counts, self.problems = Counter(), []
        # The file of each version: as uploads were acknowledged, as the store has it, and as predictions showed it.
        self._acknowledged, self._stored, self._answered = {}, {}, set()
        self.memory = []
        # From each crash to the answer that a new caller of that replica got.
        self.recovery_seconds = []

    def run(self):
        with contextlib.ExitStack() as stack:
            self._cluster = Cluster(self._folder, stack)
            self._upload(self._connect(), "m", self._files.make(next(self._numbers)), activate=True)
            for name, hostile in HOSTILE.items():
                self._call(self._connect(), "POST", f"/models/{name}", hostile.graph)
            with ThreadPoolExecutor(_CALLERS + 3) as pool:
                work = [pool.submit(self._predict, random.Random(seed)) for seed in range(_CALLERS)]
                work += [pool.submit(self._swap, random.Random(0)), pool.submit(self._hang_up, random.Random(0))]
                work.append(pool.submit(self._send_hostile))
                try:
                    self._disrupt_and_measure(random.Random(0))
                finally:
                    self._done.set()
                for each in work:
                    each.result()
            self._audit()
        return self

    def _count(self, what, problem=None):
        with self._lock:
            self.counts[what] += 1
            self.problems += [f"{what}: {problem}"] if problem else []

    def _connect(self, port=None):
        return http.client.HTTPConnection("127.0.0.1", port or self._cluster.port, timeout=120)

    def _call(self, connection, method, path, body=None, status=None):
        """The reply's body, or None after a failure, which is counted. `status` is the one expected, if not 2xx."""
        began = time.monotonic()
        try:
            connection.request(method, path, body, {"Authorization": f"Bearer {KEY}"})
            reply = connection.getresponse()
            upstream = reply.getheader("X-Upstream", "")
            content = reply.read()
            if reply.status == status or (status is None and reply.status < 300):
                return content
            failure, is_cut_off = f"{reply.status} {content[:200]}", reply.status == 502
            if method == "DELETE" and reply.status == 404 and "," in upstream:
                # nginx repeated it, and the replica that broke off had already deleted the version.
                upstream, is_cut_off = upstream.partition(",")[0], True
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            is_direct = connection.port != self._cluster.port
            # Through nginx, only a reply that broke off names its replica.
            upstream = (
                f":{connection.port}"
                if is_direct
                else upstream
                if isinstance(error, http.client.IncompleteRead)
                else ""
            )
            failure, is_cut_off = repr(error), True
        if is_cut_off and self._cluster.was_in_killed_process(upstream, began):
            self._count("requests lost in a killed process")
        else:
            event, port, when = self._cluster.last_event
            context = f"sent {began - when:.3f} s after the {event} of :{port}"
            self._count("other failed requests", f"{method} {path} through {upstream}, {context}: {failure}")
        return None

    def _predict(self, draw):
        connection = self._connect()
        while not self._done.is_set():
            self._check(connection, "m", draw.sample(range(len(ROWS)), draw.choice((1, 1, 1, 2, 5, 100))))

    def _check(self, connection, ref, rows):
        content = self._call(connection, "POST", "/predict", json.dumps({"model": ref, "inputs": ROWS[rows].tolist()}))
        if content is not None:
            reply = json.loads(content)
            number = self._files.answered_by(rows, reply["outputs"]["y"])
            self._answered.add((reply["model"], reply["version"], number))
            self._count("checked answers")
            if number is None:
                self._count("wrong answers", content[:300])

    def _send_hostile(self):
        connection = self._connect()
        for name, hostile in itertools.cycle(HOSTILE.items()):
            if self._done.wait(0.2):
                return
            content = self._call(
                connection, "POST", f"/predict?model={name}", json.dumps(hostile.request), hostile.status
            )
            if content is not None:
                self._count("requests that crash or hang bare onnxruntime")
                if json.loads(content).get("outputs") != hostile.outputs:
                    self._count("wrong answers", content[:300])

    def _crash(self, index):
        pid, began = self._cluster.crash(index), time.monotonic()
        self._check(self._connect(self._cluster.ports[index]), "m", [0])
        self.recovery_seconds.append(time.monotonic() - began)
        self._count("crashes")
        wait_until(lambda: self._cluster.replicas[index].worker_pid != pid, "the new worker to be ready")

    def _upload(self, connection, name, content, activate):
        if (reply := self._call(connection, "POST", f"/models/{name}?activate={activate}", content)) is None:
            return None
        version, number = json.loads(reply)["version"], self._files.number_of[hashlib.sha256(content).hexdigest()]
        if self._acknowledged.setdefault((name, version), number) != number:
            self._count("lost uploads", f"{name}:{version} was given to two")
        self._count("acknowledged uploads")
        return version

    def _swap(self, draw):
        connection = self._connect()
        while not self._done.wait(0.5):
            new = self._upload(connection, "m", self._files.make(next(self._numbers)), draw.random() < 0.5)
            if new is None or (described := self._call(connection, "GET", "/models/m")) is None:
                continue
            for _ in range(4):
                self._check(connection, f"m:{new}", [0])
            versions = json.loads(described)["versions"]
            other = draw.choice(versions[-3:-1])
            for target in ({"weights": {new: 1, other: 1}}, {"version": other}, {"version": new}):
                is_moved = self._call(connection, "PUT", "/models/m/aliases/live", json.dumps(target))
                self.counts["alias moves"] += bool(is_moved)
                self._done.wait(0.5)
            for old in versions[:-_VERSIONS_KEPT] if is_moved else ():
                if self._note_stored(connection, "m", old):
                    self._call(connection, "DELETE", f"/models/m:{old}")

    def _note_stored(self, connection, name, version):
        if (content := self._call(connection, "GET", f"/models/{name}:{version}/file")) is not None:
            self._stored[name, version] = self._files.number_of.get(hashlib.sha256(content).hexdigest())
        return content is not None

    def _hang_up(self, draw):
        while not self._done.wait(0.02):
            path = draw.choice(("/predict?model=m", "/predict?model=m", "/models/abandoned"))
            body = json.dumps({"inputs": ROWS[: draw.choice((1, 200))].tolist()})
            head = (
                f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(body)}"
            )
            request = f"{head}\r\n\r\n{body}".encode()
            is_whole = "predict" in path and draw.random() < 0.5
            port = draw.choice((self._cluster.port, *self._cluster.ports))
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 120) as caller:
                caller.sendall(request if is_whole else request[: draw.randrange(1, len(request))])
                self._count("hang-ups")

    def _disrupt_and_measure(self, draw):
        began = time.monotonic()
        self._upload(self._connect(), "large", self._large_file(), activate=True)
        upload_seconds = time.monotonic() - began
        for index in itertools.cycle((0, 1)):
            if status := self._cluster.restart(index):
                self._count("failed exits", f"the status was {status}")
            self._count("restarts")
            self._crash(index)
            arguments = (self._connect(self._cluster.ports[1 - index]), "large", self._large_file(), True)
            with ThreadPoolExecutor(1) as pool:
                upload = pool.submit(self._upload, *arguments)
                # Somewhere between the first byte and just after the reply.
                time.sleep(draw.uniform(0, upload_seconds))
                self._cluster.kill(1 - index)
            self._count("kills in mid-upload" if upload.result() is None else "kills just after an upload")
            if index and time.monotonic() - began > _DISRUPTED_SHARE * self._seconds:
                break
        time.sleep(_WARM_UP_SHARE * self._seconds)
        while time.monotonic() - began < self._seconds or not self.memory:
            self.memory.append(self._cluster.resident_bytes())
            time.sleep(1)

    def _large_file(self):
        return self._files.make(next(self._numbers), width=20_000)

    def _audit(self):
        for port in self._cluster.ports:
            connection = self._connect(port)
            for name in ("m", "large"):
                for version in json.loads(self._call(connection, "GET", f"/models/{name}"))["versions"]:
                    self._note_stored(connection, name, version)
                    self._check(connection, f"{name}:{version}", [0, 1])
        for key, number in self._acknowledged.items():
            if self._stored.get(key) != number:
                self._count("lost uploads", f"{key} is not in the store as it was sent")
        for name, version, number in self._answered:
            if number is not None and self._stored.get((name, version)) != number:
                self._count("wrong answers", f"{name}:{version} answered as the file {number}")
        replaced = sum(len(server.events("a worker is replaced")) for server in self._cluster.started)
        if replaced != self.counts["crashes"]:
            self._count("other crashes", f"{replaced} workers were replaced")
        for server in self._cluster.started:
            if '"traceback"' in server.log:
                self._count("tracebacks", server.log[server.log.index('"traceback"') :][:2000])

    def memory_of(self, replica):
        """In bytes, over the first and the last tenth of the time after warm-up."""
        series, tenth = [sample[replica] for sample in self.memory], max(1, len(self.memory) // 10)
        return median(series[:tenth]), median(series[-tenth:])
