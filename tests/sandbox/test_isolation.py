"""The process that opens untrusted models gets none of the server's secrets."""

import asyncio
import json
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from service.core.config import Config
from service.sandbox.environment import child_environment, secret_files
from service.sandbox.fork_server import Launch
from service.sandbox.isolation import landlock_version
from service.sandbox.processes import Processes
from service.schemas.jobs.job import JOB_FILE
from tests.support.footprint import jobs
from tests.support.models import ENDLESS
from tests.support.server import PATIENCE_SECONDS, clean_environment, wait_until

pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"), pytest.mark.fresh_interpreter]

SECRETS = dict.fromkeys(
    ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "HF_TOKEN", "DATABASE_URL", "NVIDIA_API_KEY", "ORT_AUTH"), "s3cret"
)
NEEDED = dict.fromkeys(
    """PATH HOME LD_LIBRARY_PATH LANG LC_ALL LOCPATH PYTHONPATH OMP_NUM_THREADS CUDA_VISIBLE_DEVICES CUDNN_PATH
    NVIDIA_TF32_OVERRIDE VK_DRIVER_FILES MESA_VK_DEVICE_SELECT XDG_RUNTIME_DIR HSA_OVERRIDE_GFX_VERSION
    ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER""".split(),  # noqa: SIM905
    "kept",
)
REPORTER = """
import json, pathlib, socket

def is_allowed(action, argument):
    try:
        action(argument)
    except PermissionError:
        return False
    return True

def main(folder):
    port, *files = json.loads((folder / "asked").read_text())
    readable = [file for file in files if is_allowed(pathlib.Path.read_bytes, pathlib.Path(file))]
    (folder / "found").write_text(json.dumps([readable, is_allowed(socket.create_connection, ("127.0.0.1", port))]))
    return 0
"""


def test_only_needed_and_named_variables_are_passed_on():
    passed = child_environment(Config(child_variables="NPU_LICENCE_KEY"), SECRETS | NEEDED | {"NPU_LICENCE_KEY": "1"})
    assert passed == NEEDED | {"NPU_LICENCE_KEY": "1", "OPENBLAS_NUM_THREADS": "1"}


def test_the_files_with_keys_are_hidden(tmp_path):
    (keys := tmp_path / "keys").write_text("s3cret-in-a-file")
    assert secret_files(Config(admin_key_file=keys), {"ORTSERVE_CONFIG": "a.yaml"}) == [str(keys), "a.yaml"]


def working_child(server):
    """Its folder in /proc, once it has set its caps."""
    processes = (Path(f"/proc/{pid}") for pid in jobs(server))
    return next((each for each in processes if (each / "oom_score_adj").read_text() == "1000\n"), None)


def test_a_servers_child_has_no_secret_in_its_variables_descriptors_or_task(start_server, tmp_path):
    (keys := tmp_path / "keys").write_text("s3cret-in-a-file")
    (settings := tmp_path / "settings.yaml").write_text("predict_key: s3cret-in-the-settings")
    server = start_server(
        *("--config", settings),
        # As a shell hands over a key with `<(...)`.
        command=("sh", "-c", 'exec "$@" 9<keys', "sh", sys.executable, "-m", "service"),
        environment=SECRETS,
        admin_key="s3cret",
        admin_key_file=keys,
        s3_access_key_id="s3cret",
        s3_secret_access_key="s3cret",
        probe_timeout_s=1,
    )
    server.http.headers["Authorization"] = "Bearer s3cret"
    with ThreadPoolExecutor() as pool:
        upload = pool.submit(server.publish, "endless", ENDLESS)
        child = wait_until(lambda: working_child(server), "the child")
        task = (child / "fd/2").resolve().with_name(JOB_FILE)
        assert "s3cret" not in (child / "environ").read_text() + task.read_text("latin-1")
        assert (child / "fd/9").resolve() != keys
        assert "NoNewPrivs:\t1" in (child / "status").read_text()
        upload.result()


@pytest.mark.skipif(sys.platform != "linux" or landlock_version() < 4, reason="needs the Landlock of Linux 6.7")
def test_an_isolated_process_reads_neither_its_parent_nor_a_key_file_and_connects_nowhere(tmp_path):
    (tmp_path / "reporter.py").write_text(REPORTER)
    (tmp_path / "volume").mkdir()
    key, link, beside = tmp_path / "volume/key", tmp_path / "link", tmp_path / "volume/model"
    for file in (key, beside):
        file.write_text("content")
    link.symlink_to(key)
    files = [f"/proc/{os.getpid()}/environ", str(key), str(link), str(beside), "/proc/self/status"]

    def report(*hidden):
        environment = clean_environment(PYTHONPATH=str(tmp_path))
        with socket.create_server(("127.0.0.1", 0)) as listener, (tmp_path / "log").open("w+b") as log:
            (tmp_path / "asked").write_text(json.dumps([listener.getsockname()[1], *files]))
            launch = Launch("reporter", [], str(tmp_path), list(hidden))
            assert asyncio.run(Processes(environment).run(launch, log, PATIENCE_SECONDS)) == 0
        return json.loads((tmp_path / "found").read_text())

    assert report(str(link), "/absent") == [files[3:], False]
    assert report() == [files[1:], False]
