"""Triton with its Python backend, as nvidia-pytriton carries it.

python -m benchmarks.peers.tritonserver REPOSITORY SCRATCH_FOLDER PORT [FLAG ...]
"""

import os
import sys
import sysconfig
import venv
from collections.abc import Sequence
from pathlib import Path


def _environment(folder: Path, packages: Path) -> Path:
    """The programs of a virtual environment with this one's packages, and those of PYTHONPATH."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    (site / "packages.pth").write_text("\n".join([str(packages), *os.getenv("PYTHONPATH", "").split(os.pathsep)]))
    return folder / "bin"


def become(repository: Path, folder: Path, port: int, more_flags: Sequence[str]) -> None:
    """Replaces this process with `tritonserver`. A flag in `more_flags` overrides one that is set here."""
    packages = Path(sysconfig.get_path("purelib"))
    triton = packages / "pytriton/tritonserver"
    # The wheel has a stub for each Python, and Triton looks for the one that fits beside the backend.
    backend, stubs = folder / "backends/python", triton / "python_backend_stubs"
    backend.mkdir(parents=True)
    for file in (*(triton / "backends/python").iterdir(), *(stubs / sysconfig.get_python_version()).iterdir()):
        (backend / file.name).symlink_to(file)
    libraries = [sysconfig.get_config_var("LIBDIR"), packages / "nvidia_pytriton.libs", os.getenv("LD_LIBRARY_PATH")]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(str(library) for library in libraries if library)
    os.environ["PYTHONHOME"] = sys.base_prefix
    # The stub ignores PYTHONPATH, and takes the packages of the first python3 in PATH. It needs this numpy 1.
    os.environ["PATH"] = os.pathsep.join([str(_environment(folder / "python", packages)), os.environ["PATH"]])
    flags = {
        "model-repository": repository,
        "backend-directory": backend.parent,
        "backend-config": f"python,shm-region-prefix-name=benchmark_{port}_",
        "http-address": "127.0.0.1",
        "grpc-address": "127.0.0.1",
        "http-port": port,
        "http-thread-count": 2,
        "exit-timeout-secs": 1,
        "log-info": "false",
        **{f"allow-{service}": "false" for service in ("grpc", "metrics", "sagemaker", "vertex-ai")},
    }
    program = triton / "bin/tritonserver"
    os.execv(program, [program, *(f"--{name}={value}" for name, value in flags.items()), *more_flags])


if __name__ == "__main__":
    become(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
