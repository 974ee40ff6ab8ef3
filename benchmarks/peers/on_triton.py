"""Triton with its Python backend, as nvidia-pytriton carries it. This process becomes `tritonserver`."""

import os
import sys
import sysconfig
from pathlib import Path

from benchmarks.peers.plan import Plan, given_plan


def _configuration(plan: Plan) -> str:
    lines = ['backend: "python"', f"max_batch_size: {plan.batch}"]
    # The kind only places Triton's own tensors: the model chooses its device.
    lines.append(f"instance_group {{ count: {plan.workers} kind: KIND_CPU }}")
    if plan.batch > 1:
        # With no wait, which costs much at one connection and gains little under load.
        lines.append("dynamic_batching {}")
    for side, tensors, more in (("input", plan.inputs, "allow_ragged_batch: true"), ("output", plan.outputs, "")):
        for name, (datatype, rank) in tensors.items():
            shape = f"dims: {[-1] * (rank - 1)}" if rank > 1 else "dims: [1] reshape { shape: [] }"
            lines.append(f'{side} {{ name: "{name}" data_type: TYPE_{datatype} {shape} {more} }}')
    return "\n".join(lines)


def main() -> None:
    plan, packages = given_plan(), Path(sysconfig.get_path("purelib"))
    triton, model = packages / "pytriton/tritonserver", Path(plan.folder, "models/model")
    (model / "1").mkdir(parents=True)
    (model / "config.pbtxt").write_text(_configuration(plan))
    # The stub's Python is isolated, and ignores PYTHONPATH.
    folders = [str(packages), str(Path(__file__).parents[2])]
    source = Path(__file__).with_name("triton_model.py").read_text()
    (model / "1/model.py").write_text(f"import sys\nsys.path[:0] = {folders!r}\n{source}")
    # The wheel has a stub for each Python, and Triton looks for the one that fits beside the backend.
    backend, stubs = Path(plan.folder, "backends/python"), triton / "python_backend_stubs"
    backend.mkdir(parents=True)
    for file in (*(triton / "backends/python").iterdir(), *(stubs / sysconfig.get_python_version()).iterdir()):
        (backend / file.name).symlink_to(file)
    libraries = [sysconfig.get_config_var("LIBDIR"), packages / "nvidia_pytriton.libs", os.getenv("LD_LIBRARY_PATH")]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(str(folder) for folder in libraries if folder)
    os.environ["PYTHONHOME"] = sys.base_prefix
    flags = {
        "model-repository": model.parent,
        "backend-directory": backend.parent,
        "backend-config": f"python,shm-region-prefix-name=benchmark_{plan.port}_",
        "http-address": "127.0.0.1",
        "http-port": plan.port,
        "http-thread-count": 2,
        "exit-timeout-secs": 1,
        "log-info": "false",
        **{f"allow-{service}": "false" for service in ("grpc", "metrics", "sagemaker", "vertex-ai")},
    }
    program = triton / "bin/tritonserver"
    os.execv(program, [program, "--disable-auto-complete-config", *(f"--{name}={flags[name]}" for name in flags)])


if __name__ == "__main__":
    main()
