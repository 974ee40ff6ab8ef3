"""Triton with one ONNX file behind its Python backend. This process becomes `tritonserver`."""

import os
import shutil
from pathlib import Path

from benchmarks.peers import tritonserver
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
    plan = given_plan()
    model = Path(plan.folder, "models/model")
    (model / "1").mkdir(parents=True)
    (model / "config.pbtxt").write_text(_configuration(plan))
    shutil.copy(Path(__file__).with_name("triton_model.py"), model / "1/model.py")
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[2])
    tritonserver.become(model.parent, Path(plan.folder), plan.port, ["--disable-auto-complete-config"])


if __name__ == "__main__":
    main()
