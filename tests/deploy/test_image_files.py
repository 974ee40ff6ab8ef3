"""What goes into the images, as far as that can be checked without building them."""

import re
import subprocess
import sys

from tests.deploy.programs import DEPLOY, free_port, output_of
from tests.support.models import adding
from tests.support.server import ROOT, clean_environment


def pins(file):
    return set(re.findall(r"^([\w.-]+)==(\S+)", file.read_text(), re.MULTILINE))


def test_the_images_hold_the_versions_that_are_tested():
    tested, cpu, gpu = map(pins, (ROOT / "requirements.lock", DEPLOY / "locks/cpu.lock", DEPLOY / "locks/gpu.lock"))
    assert cpu == {pin for pin in tested if pin[0] != "onnxruntime-gpu"}, "run `make lock`"
    assert tested < gpu, "run `make lock`"
    assert [name for name, _ in gpu - tested if not name.startswith("nvidia-")] == [], "run `make lock`"


def check_health(**variables):
    command = [sys.executable, DEPLOY / "healthcheck.py"]
    done = subprocess.run(command, env=clean_environment(**variables), capture_output=True, text=True)
    return done.returncode, done.stderr


def test_the_health_check_finds_the_port_in_the_config_file_and_needs_no_key(start_server, tmp_path):
    server = start_server(admin_key="a", predict_key="b")
    (tmp_path / "config.yaml").write_text(f"port: {server.port}")
    assert check_health(ORTSERVE_CONFIG=str(tmp_path / "config.yaml"), ORTSERVE_HOST="0.0.0.0") == (0, "")


def test_the_health_check_works_with_tls_and_a_root_path(start_server, tmp_path):
    pem = tmp_path / "server.pem"
    output_of("openssl", "req", "-x509", "-nodes", "-subj", "/CN=models.example", "-keyout", pem, "-out", pem)
    server = start_server(tls_cert_file=pem, root_path="/ml")
    assert check_health(ORTSERVE_PORT=str(server.port), ORTSERVE_TLS_CERT_FILE=str(pem)) == (0, "")


def test_the_health_check_fails_without_a_server():
    status, message = check_health(ORTSERVE_PORT=str(free_port()))
    assert (status, message.startswith("no answer from 127.0.0.1")) == (1, True)


def test_the_health_check_fails_with_the_reason_while_a_model_lacks_its_gpu(start_server):
    first = start_server()
    first.publish("m", adding(1))
    first.stop()
    server = start_server(device="gpu", environment={"CUDA_VISIBLE_DEVICES": ""})
    status, message = check_health(ORTSERVE_PORT=str(server.port))
    assert (status, "CUDA" in message) == (1, True)
