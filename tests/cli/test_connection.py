"""What all client commands share: the URL, the key, and how they fail."""

import json

import pytest

from tests.cli.support import Command, misused, printed, refused
from tests.support.models import adding
from tests.support.server import ORTSERVE, Server


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    (folder / "admin.keys").write_text("# The newest key\nadmin\nolder\n")
    (folder / "predict.keys").write_text("reader\n")
    server = Server(folder, admin_key="admin", predict_key="reader")
    yield Command(folder, server.url)
    server.stop()


@pytest.mark.parametrize(
    ("flags", "variables", "code"),
    [
        ([], {}, "invalid_key"),
        (["--key", "admin"], {"ORTSERVE_ADMIN_KEY": "wrong"}, "model_not_found"),
        ([], {"ORTSERVE_ADMIN_KEY": "admin, older", "ORTSERVE_PREDICT_KEY": "reader"}, "model_not_found"),
        ([], {"ORTSERVE_ADMIN_KEY_FILE": "admin.keys", "ORTSERVE_PREDICT_KEY": "reader"}, "model_not_found"),
        ([], {"ORTSERVE_ADMIN_KEY": "", "ORTSERVE_PREDICT_KEY": "reader"}, "admin_required"),
        ([], {"ORTSERVE_PREDICT_KEY_FILE": "predict.keys"}, "admin_required"),
    ],
)
def test_which_key_is_sent(guarded, flags, variables, code):
    """Only the admin key gets as far as looking for the model."""
    assert code in refused(guarded("rm", "absent:1", *flags, **variables))


def test_an_empty_server_says_how_to_add_a_model(guarded):
    result = guarded("list", "--key", "reader")
    assert printed(result) == ""
    assert b"ortserve push" in result.stderr


def test_an_unusable_key_is_not_echoed(offline):
    assert "sécret" not in misused(offline("list", "--key", "sécret"))
    assert "ORTSERVE_ADMIN_KEY_FILE" in misused(offline("list", ORTSERVE_ADMIN_KEY_FILE="absent"))


def test_the_flag_beats_the_variable_needs_no_scheme_and_skips_proxies_on_loopback(offline, server, dead_url):
    result = offline("list", "--json", "--url", f"127.0.0.1:{server.port}/", http_proxy=dead_url, no_proxy="")
    assert json.loads(printed(result)) == server.http.get("/models").json()


@pytest.mark.parametrize("url", ["ftp://127.0.0.1:{port}", "127.0.0.1:{port}x", "http://", "127.0.0.1:{port}?a=1"])
def test_a_wrong_url(offline, dead_url, url):
    assert "not a server's URL" in misused(offline("list", "--url", url.format(port=dead_url.rpartition(":")[2])))


@pytest.mark.parametrize("arguments", [["list"], ["push", "m", "m.onnx"], ["pull", "m"], ["predict", "m", "[1]"]])
def test_an_unreachable_server(offline, dead_url, tmp_path, arguments):
    (tmp_path / "m.onnx").write_text(adding(1))
    assert f"cannot reach {dead_url}" in refused(offline(*arguments))


@pytest.mark.parametrize(
    ("command", "status", "body"),
    [(["list"], 502, b"<html>"), (["list"], 200, b"[]"), (["pull", "m"], 200, b"<html>")],
)
def test_a_server_that_is_not_ortserve(offline, answering, command, status, body):
    assert "not as ortserve does" in refused(offline(*command, "--url", answering(status, body)))


def test_a_servers_error_stays_one_line_of_text(offline, answering):
    url = answering(422, json.dumps({"error": "[red]a\nb\x1b[0m", "code": "c"}).encode())
    assert refused(offline("list", "--url", url)) == r"error: [red]a\nb\x1b[0m (422 c)"


@pytest.mark.parametrize("arguments", [["--help"], ["serve", "--help"], ["push", "--help"], ["--version"]])
def test_help_imports_nothing_heavy(offline, arguments):
    result = offline(*arguments, PYTHONPROFILEIMPORTTIME=1)
    assert "ortserve" in printed(result)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.decode().splitlines()}
    assert "typer" in imported
    assert imported.isdisjoint({"onnx", "onnxruntime", "numpy", "httpx", "rich"})


def test_standard_output_may_be_closed(offline):
    result = offline("--version", command=("sh", "-c", 'exec "$@" >&-', "sh", *ORTSERVE))
    assert (result.returncode, result.stderr) == (0, b"")
