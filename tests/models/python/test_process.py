import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import pytest

from service.core.errors import DeadlinePassed
from service.sandbox.isolation import can_block_tcp
from tests.models.python.hosting import PORTS, ask, eventually, hosted, is_alive, refusal

OBEYING = """
    def answer(self, request):
        exec(request.request_id())
        return reply(os.getpid())
"""
WITH_GRANDCHILD = """
    def initialize(self, args):
        import subprocess
        self.helper = subprocess.Popen(["sleep", "60"], start_new_session=True)
        self.note = args["model_repository"] + "/../finalized"

    def answer(self, request):
        assert not request.request_id(), "refused"
        return reply([os.getpid(), os.getppid(), self.helper.pid])

    def finalize(self):
        open(self.note, "w").close()
"""
SEND = "pb.InferenceRequest.channel._socket.sendall"


@hosted
async def test_a_process_that_ends_or_sends_nonsense_fails_its_request_and_is_replaced(hosting):
    model = await hosting.start(OBEYING)
    cases = {
        "import ctypes; ctypes.string_at(0)": "signal 11",
        "sys.exit()": "exited with the status 1",
        f"{SEND}(b'\\xff' * 16); time.sleep(60)": "malformed",
        "pb.InferenceRequest.channel.send('done', []); time.sleep(60)": "malformed",
    }
    for code, cause in cases.items():
        before = await ask(model)
        error, after = await asyncio.gather(refusal(ask(model, id=code)), ask(model))
        assert (error.code, cause in error.message, after != before) == ("python_unavailable", True, True), error
    assert (model.meter.python_restarts, model.failure) == ({"crashed": len(cases)}, None)


@hosted
async def test_a_malformed_tensor_fails_only_its_request(hosting):
    model = await hosting.start("""
        def answer(self, request):
            import _ortserve.instance as instance, _ortserve.wire as wire
            forged = wire.Block([{}], [wire.Packed("y", *eval(request.request_id() or "0, 0, 0"))])
            instance.pack = (lambda _: forged) if request.request_id() else wire.pack
            return reply(os.getpid())
    """)
    before = await ask(model)
    for forged in ("'TYPE_FP32', [9], b'1234'", "'object', [1], bytes(8)", "'TYPE_STRING', [10**12], b'\\xff' * 8"):
        assert "malformed tensor" in (await refusal(ask(model, id=forged))).message
    assert await ask(model) == before


@hosted
async def test_a_hang_is_replaced_and_the_log_says_where_it_was(hosting, caplog):
    caplog.set_level("INFO", "ortserve")
    model = await hosting.start(OBEYING, stuck_after_s=0.1)
    before = await ask(model)
    assert isinstance(await refusal(ask(model, seconds=0.1, id="time.sleep(60)")), DeadlinePassed)
    assert await ask(model) != before
    assert (model.meter.python_restarts, is_alive(before)) == ({"stuck": 1}, False)
    assert any("in answer" in record.fields.get("text", "") for record in caplog.records)


@hosted
async def test_a_leak_is_replaced_between_requests_and_a_runaway_at_once(hosting):
    model = await hosting.start(OBEYING, python_memory_mb=120)
    before = await ask(model, id="self.leak = b'x' * (115 << 20)")
    await eventually(lambda: model.meter.python_restarts == {"memory": 1})
    assert await ask(model) != before
    error = await refusal(ask(model, id="self.leak = b'x' * (200 << 20); time.sleep(60)"))
    assert "120 MB of python_memory_mb" in error.message


@hosted
async def test_a_model_that_cannot_restart_is_not_ready_until_it_can(hosting):
    broken = hosting.folder / "broken"
    model = await hosting.start(OBEYING + f"\n    assert not os.path.exists({str(broken)!r}), 'no vocabulary'")
    process = await ask(model)
    broken.touch()
    os.kill(process, signal.SIGKILL)
    await eventually(lambda: model.failure)
    error = await refusal(ask(model))
    assert (error.code, "no vocabulary" in error.message) == ("python_unavailable", True)
    broken.unlink()
    await eventually(lambda: model.failure is None)
    assert await ask(model) != process


@pytest.mark.parametrize(
    ("methods", "config", "server", "said"),
    [
        ("import cv2_absent.data", PORTS, {}, f"imports 'cv2_absent', which {sys.executable} lacks; install"),
        ("def initialize(self, args): pb.MetricFamily", PORTS, {}, "`MetricFamily` is for custom metrics"),
        ("def initialize(self, args): 1 / 0", PORTS, {}, "ZeroDivisionError: division by zero at "),
        ("def (", PORTS, {}, "SyntaxError"),
        ("os._exit(3)", PORTS, {}, "exited with the status 3"),
        ("time.sleep(60)", PORTS, {"python_start_timeout_s": 0.3}, "raise python_start_timeout_s"),
        ("", PORTS, {"python_memory_mb": 1}, "python_memory_mb"),
        ("", PORTS, {"python_interpreter": "/no/python"}, "python_interpreter (/no/python)"),
        ("", PORTS.replace("FP32", "BF16"), {}, "TYPE_BF16"),
        ("", PORTS + 'default_model_filename: "../other.py"', {}, "default_model_filename"),
        ("", PORTS + 'parameters { key: "EXECUTION_ENV_PATH" value { string_value: "e.tar.gz" } }', {}, "unpack it"),
    ],
)
@hosted
async def test_a_model_that_cannot_start_says_why(hosting, methods, config, server, said):
    assert said in (await refusal(hosting.start(methods, config, **server))).message


@hosted
async def test_the_last_reference_finalizes_the_model_and_ends_its_descendants(hosting):
    model = await hosting.start(WITH_GRANDCHILD)
    processes = (await ask(model)).tolist()
    await refusal(ask(model, id="fail"))
    assert all(map(is_alive, processes))
    del model
    await eventually(lambda: not any(map(is_alive, processes)))
    assert (hosting.folder / "finalized").exists()


@hosted
async def test_descendants_end_with_a_worker_that_is_killed(hosting):
    worker = f"""
import os, pathlib, uvloop
from tests.models.python.hosting import Hosting, ask
async def main():
    model = await Hosting(pathlib.Path({str(hosting.folder)!r})).start({WITH_GRANDCHILD!r})
    print((await ask(model)).tolist(), flush=True)
    os.kill(os.getpid(), 9)
uvloop.run(main())
"""
    root = Path(__file__).parents[3]
    processes = json.loads(subprocess.run([sys.executable, "-c", worker], cwd=root, stdout=subprocess.PIPE).stdout)
    await eventually(lambda: not any(map(is_alive, processes)))


@hosted
async def test_another_interpreter_needs_only_numpy(hosting):
    venv.create(environment := hosting.folder / "environment", symlinks=True)
    python = str(environment / "bin/python")
    assert "numpy" in (await refusal(hosting.start(python_interpreter=python))).cause
    for entry in Path(np.__file__).parents[1].glob("numpy*"):
        (next(environment.glob("lib/*/site-packages")) / entry.name).symlink_to(entry)
    model = await hosting.start("def answer(self, request): return reply(sys.prefix)", python_interpreter=python)
    assert await ask(model) == str(environment)


@hosted
async def test_the_process_gets_no_secret_variable_and_no_descriptor(hosting, monkeypatch):
    given = {"HF_HOME": "/cache", "TOKENIZERS_PARALLELISM": "false", "MY_TOKEN": "named"}
    for name, value in {**given, "ORTSERVE_ADMIN_KEY": "a", "AWS_SECRET_ACCESS_KEY": "b", "HF_TOKEN": "c"}.items():
        monkeypatch.setenv(name, value)
    methods = "def answer(self, request): return report([dict(os.environ), len(os.listdir('/dev/fd'))])"
    with (hosting.folder / "open").open("w") as file:
        os.set_inheritable(file.fileno(), True)
        model = await hosting.start(methods, python_variables=["MY_TOKEN"])
    variables, descriptors = json.loads((await ask(model)).item())
    assert variables.items() >= {**given, "ORT_DISABLE_TELEMETRY": "1"}.items()
    assert not variables.keys() & {"ORTSERVE_ADMIN_KEY", "AWS_SECRET_ACCESS_KEY", "HF_TOKEN"}
    # The standard three, the connection, and the listing's own.
    assert descriptors == 5


@pytest.mark.skipif(not can_block_tcp(), reason="needs Landlock's rules for TCP")
@hosted
async def test_the_process_reaches_neither_key_files_nor_the_worker_nor_other_ports(hosting):
    (key := hosting.folder / "key").write_text("secret")
    with contextlib.ExitStack() as stack:
        listed, own, other = (stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname() for _ in "123")
        model = await hosting.start(OBEYING, predict_key_file=key, port=own[1], python_ports=[listed[1], own[1]])
        connect = "__import__('socket').create_connection({})".format
        await ask(model, id=connect(listed))
        for code in (connect(own), connect(other), f"open({str(key)!r})", f"open('/proc/{os.getpid()}/environ')"):
            assert "PermissionError" in (await refusal(ask(model, id=code))).message


@pytest.mark.parametrize(("variable", "cache"), [("HF_HOME", "new"), ("HOME", "new/.cache")])
@hosted
async def test_a_new_cache_beside_a_key_file_can_be_read(hosting, monkeypatch, variable, cache):
    (key := hosting.folder / "key").write_text("secret")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv(variable, str(hosting.folder / "new"))
    methods = f"""
    def answer(self, request):
        os.makedirs(folder := {str(hosting.folder / cache / "hub")!r})
        with open(folder + "/file", "w+") as file:
            return reply(file.write("text"))
    """
    assert await ask(await hosting.start(methods, predict_key_file=key)) == 4
