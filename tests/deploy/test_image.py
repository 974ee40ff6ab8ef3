"""Both images, built and run with buildah, which needs no Docker engine and no image registry. `make test-image`."""

import json
import os
import secrets
import shutil
import signal
import ssl
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from tests.deploy.programs import answers, free_port, output_of, running
from tests.support.models import onnx_text
from tests.support.server import ALLOW_SOFTWARE, PATIENCE_SECONDS, ROOT, refusal

pytestmark = pytest.mark.tools

IRIS = ROOT / "docs/examples/iris.onnxtxt"
SETOSA = {"model": "iris", "inputs": [[5.1, 3.5, 1.4, 0.2]], "outputs": ["label"]}
LOWER_CASE = onnx_text('g (string[N] x) => (string[N] y) { y = StringNormalizer <case_change_action = "LOWER"> (x) }')
USER = 10001
# Its manifest names the library by its real path.
LAVAPIPE = (ROOT / "build/lavapipe").resolve()
# vfs is slower, and works where overlay does not, as inside a container.
DRIVER = os.environ.get("STORAGE_DRIVER", "overlay")


class Buildah:
    """With a storage of its own, so that the host's images are left alone."""

    def __init__(self, folder):
        self.folder = folder
        self.command = ("buildah", "--root", folder / "root", "--runroot", folder / "run", "--storage-driver", DRIVER)

    def __call__(self, *arguments):
        return output_of(*self.command, *arguments).strip()


class Container:
    def __init__(self, buildah, target):
        self.target = target
        self._buildah = buildah
        self._name = buildah("from", "--pull-never", target)
        self.config = json.loads(buildah("inspect", "--type", "image", target))["Docker"]["config"]
        # buildah would mount a volume of its own in place of the one that a test gives.
        buildah("config", *(f"--volume={path}-" for path in self.config["Volumes"]), self._name)
        self.root = Path(buildah("mount", self._name))

    def command(self, *command, volumes=(), **settings):
        options = [f"--env=ORTSERVE_{name.upper()}={value}" for name, value in settings.items()]
        options += [f"--volume={volume}" for volume in volumes]
        return list(map(str, [*self._buildah.command, "run", "--isolation=chroot", *options, self._name, *command]))

    def is_healthy(self, **options):
        _, *check = self.config["Healthcheck"]["Test"]
        return subprocess.run(self.command(*check, **options), capture_output=True).returncode == 0

    def doctor(self, *variables, **options):
        """Its exit status, and its findings by subject."""
        command = self.command("env", *variables, "ortserve", "doctor", **options)
        done = subprocess.run(command, capture_output=True, text=True)
        return done.returncode, dict(line.split(maxsplit=1) for line in done.stdout.splitlines())

    @contextmanager
    def serving(self, log, *arguments, port, **options):
        """As `docker run IMAGE ARGUMENTS`, but on loopback, since the network here is the host's."""
        words = [*self.config["Entrypoint"], *(arguments or self.config["Cmd"])]
        command = self.command(*words, host="127.0.0.1", port=port, **options)
        with (
            httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE_SECONDS, trust_env=False) as http,
            running(log, *command, ready=lambda: answers(http, "/readyz")) as process,
        ):
            try:
                yield http
            finally:
                # As `docker stop` does: a signal to the entry point alone.
                os.kill(descendant_named("tini", process.pid), signal.SIGTERM)
            assert process.wait(PATIENCE_SECONDS) == 0, log.read_text()


def descendant_named(name, ancestor):
    pending = [ancestor]
    while Path(f"/proc/{(pid := pending.pop())}/comm").read_text().strip() != name:
        pending += map(int, output_of("ps", "-o", "pid=", "--ppid", pid).split())
    return pid


def debian_mirror():
    """The one that the host's own apt uses."""
    return output_of("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()[0]


def pip_like_the_hosts(folder):
    """Options that give the build the host's package index and certificates, and leave neither in the image."""
    lines = output_of(sys.executable, "-m", "pip", "config", "list").splitlines()
    indexes = [line.partition("=")[2].strip("'") for line in lines if ".index-url=" in line]
    (folder / "pip.conf").write_text("[global]\ncert = /run/host.crt\n")
    certificates = os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile
    volumes = [f"--volume={folder / 'pip.conf'}:/etc/pip.conf:ro", f"--volume={certificates}:/run/host.crt:ro"]
    return volumes + [f"--build-arg=PIP_INDEX_URL={index}" for index in indexes[-1:]]


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    buildah = Buildah(tmp_path_factory.mktemp("buildah"))
    try:
        output_of("debootstrap", "--variant=minbase", "bookworm", buildah.folder / "base", debian_mirror())
        output_of("chroot", buildah.folder / "base", "apt-get", "clean")
        empty = buildah("from", "scratch")
        buildah("add", empty, buildah.folder / "base", "/")
        buildah("config", "--env", "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", empty)
        buildah("commit", "--rm", empty, "base")
        yield buildah
    finally:
        buildah("rm", "--all")
        output_of("rm", "-rf", "--one-file-system", buildah.folder)


@pytest.fixture(scope="module", params=["cpu", "gpu"])
def container(request, buildah):
    target = request.param
    buildah(
        "build",
        "--isolation=chroot",
        "--pull-never",
        # The targets then share their first stages. With vfs, each layer would be a whole copy.
        f"--layers={DRIVER != 'vfs'}",
        # The OCI format has no place for a health check.
        "--format=docker",
        "--build-arg=BASE_IMAGE=localhost/base",
        *pip_like_the_hosts(buildah.folder),
        # gpu must be what a build gives by default.
        *(["--target=cpu"] if target == "cpu" else []),
        f"--tag={target}",
        ROOT,
    )
    print("\n" + buildah("images", "--format", "{{.Name}} {{.Size}}", target), flush=True)
    yield Container(buildah, target)
    buildah("rm", "--all")


def test_an_upload_is_served_and_outlasts_a_restart_in_the_volume(container, tmp_path):
    (mount_point,) = container.config["Volumes"]
    # As Docker makes a new volume: with the owner and mode of the image's folder.
    volume = tmp_path / "volume"
    output_of("cp", "--archive", container.root / mount_point.lstrip("/"), volume)
    key, port = secrets.token_hex(), free_port()
    options = {"port": port, "admin_key": key, "volumes": [f"{volume}:{mount_point}"]}

    with container.serving(tmp_path / "first.log", **options) as http:
        for name, model in {"iris": IRIS.read_text(), "lower": LOWER_CASE}.items():
            reply = http.post(f"/models/{name}", content=model, headers={"Authorization": f"Bearer {key}"})
            assert reply.status_code == 201, reply.text
        assert container.is_healthy(port=port)
    assert not container.is_healthy(port=port)
    assert {path.stat().st_uid for path in volume.rglob("*")} == {USER}

    with container.serving(tmp_path / "second.log", workers=2, **options) as http:
        assert http.post("/predict", json=SETOSA).json()["outputs"] == {"label": [0]}
        reply = http.post("/predict", json={"model": "lower", "inputs": ["ÉCOLE", "Iris"]})
        assert reply.json()["outputs"] == {"y": ["école", "iris"]}


def test_a_folder_of_models_is_served_read_only_without_a_writable_volume(container, tmp_path):
    for name in ("models", "nothing"):
        (tmp_path / name).mkdir(mode=0o755)
    shutil.copy(IRIS, tmp_path / "models")
    volumes = [f"{tmp_path / 'models'}:/models:ro", f"{tmp_path / 'nothing'}:/data:ro"]
    arguments = ("serve", "/models", "--read-only")
    with container.serving(tmp_path / "log", *arguments, port=free_port(), volumes=volumes) as http:
        assert http.post("/predict", json=SETOSA).json()["outputs"] == {"label": [0]}
        refusal(http.post("/models/iris", content=IRIS.read_text()), 403, "read_only")


def test_a_mounted_file_configures_it_but_cannot_hide_it_from_the_published_port(container, tmp_path):
    (tmp_path / "config.yaml").write_text("host: 127.0.0.1\nstore: s3://bucket\n")
    script = """if True:
        import os, pathlib, service.core.config
        config = service.core.config.load_config(pathlib.Path(os.environ["ORTSERVE_CONFIG"]), os.environ, {})
        print(config.host, config.port, config.store, config.admin_key)"""
    volumes = [f"{tmp_path / 'config.yaml'}:/etc/ortserve/config.yaml:ro"]
    assert output_of(*container.command("python", "-c", script, volumes=volumes)) == "0.0.0.0 8000 s3://bucket []\n"
    assert container.config["ExposedPorts"].keys() == {"8000/tcp", "8001/tcp"}


def test_it_holds_one_onnxruntime_and_only_one_image_holds_cuda(container):
    (packages,) = container.root.glob("opt/ortserve/lib/python*/site-packages")
    names = {path.name.partition("-")[0] for path in packages.glob("*.dist-info")}
    expected = {"cpu": {"onnxruntime"}, "gpu": {"onnxruntime_gpu", "nvidia_cublas"}}[container.target]
    assert names & {"onnxruntime", "onnxruntime_gpu", "nvidia_cublas"} == expected


def test_the_cuda_provider_finds_every_library_but_the_drivers(container):
    script = """if True:
        import ctypes, pathlib, subprocess, onnxruntime
        providers = list(pathlib.Path(onnxruntime.__file__).parent.rglob("*providers_cuda.so"))
        if providers:
            onnxruntime.preload_dlls()
            ctypes.CDLL("libcudnn.so.9")
            for line in subprocess.check_output(["ldd", *providers], text=True).splitlines():
                if "not found" in line and line.split()[0] != "libcuda.so.1":
                    ctypes.CDLL(line.split()[0])
        print(len(providers))"""
    assert output_of(*container.command("python", "-c", script)) == {"cpu": "0\n", "gpu": "1\n"}[container.target]


def test_the_vulkan_plug_in_computes_through_the_images_own_loader(container):
    # Debian 12's lavapipe cannot index arrays of images, which WebGPU requires.
    manifest = next(LAVAPIPE.glob("share/vulkan/icd.d/*.json"), None)
    assert manifest, "run `make build/lavapipe`"
    variables = (f"{ALLOW_SOFTWARE}=1", f"VK_DRIVER_FILES={manifest}")
    status, findings = container.doctor(*variables, volumes=[f"{LAVAPIPE}:{LAVAPIPE}:ro"])
    assert status == 0, findings
    expected = {"cpu": ("WebGPU", "needs the Vulkan loader"), "gpu": ("webgpu:0", "gave the right answer")}
    subject, text = expected[container.target]
    assert text in findings[subject]


def test_mesas_software_driver_counts_only_when_it_is_allowed(container):
    status, findings = container.doctor()
    assert (status, "webgpu:0" in findings) == (0, False), findings
    _, findings = container.doctor(f"{ALLOW_SOFTWARE}=1")
    assert ("llvmpipe" in findings.get("webgpu:0", "")) == (container.target == "gpu"), findings


def test_each_makers_vulkan_driver_finds_its_libraries(container):
    script = """if True:
        import ctypes, glob, json
        for file in sorted(glob.glob("/usr/share/vulkan/icd.d/*.json") + glob.glob("/etc/vulkan/icd.d/*.json")):
            library = json.load(open(file))["ICD"]["library_path"]
            # NVIDIA's own comes from the host, and these are what it takes from the image.
            for needed in ["libEGL.so.1", "libXext.so.6"] if "nvidia" in library else [library]:
                ctypes.CDLL(needed)
            print(library)"""
    libraries = output_of(*container.command("python", "-c", script))
    makers = ["intel", "nvidia", "radeon"]
    assert [maker for maker in makers if maker in libraries] == {"cpu": [], "gpu": makers}[container.target]
    variables = dict(entry.split("=", 1) for entry in container.config["Env"])
    assert ("graphics" in variables.get("NVIDIA_DRIVER_CAPABILITIES", "").split(",")) == (container.target == "gpu")
    assert container.config["User"] == f"{USER}:{USER}"
