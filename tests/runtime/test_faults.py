import numpy as np
import onnxruntime as ort
import pytest

from service.runtime.faults import translate
from service.runtime.onnxruntime_sessions import OrtRuntime, OrtSession, cuda_options
from service.runtime.session import Fault, SessionError
from tests.support.faulty import HOST_NAME, cuda_failure
from tests.support.models import parse

FILL = parse("g (int64[1] n) => (y) { c = ConstantOfShape (n) y = Neg (c) }").SerializeToString()


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        *(
            (cuda_failure(number, "x"), Fault.STICKY_ERROR)
            for number in (226, 700, 702, 710, *range(714, 720), 721, 810)
        ),
        (cuda_failure(2, "out of memory"), Fault.OUT_OF_MEMORY),
        (cuda_failure(999, "unknown error"), Fault.DEVICE_LOST),
        (cuda_failure(35, "driver version is insufficient"), Fault.DRIVER_ERROR),
        (cuda_failure(3, "CUBLAS_STATUS_ALLOC_FAILED").replace("CUDA", "CUBLAS"), Fault.OUT_OF_MEMORY),
        (cuda_failure(3, "the resource allocation failed").replace("CUDA", "CUBLAS"), Fault.OUT_OF_MEMORY),
        (cuda_failure(700, "x").replace("CUDA", "CUDNN"), Fault.DRIVER_ERROR),
        ("Status Message: CUDA error cudaErrorIllegalAddress:an illegal memory access", Fault.STICKY_ERROR),
    ],
)
def test_cuda_errors_are_told_apart_and_lose_the_host_name(text, fault):
    error = translate(RuntimeError(text), on_gpu=True)
    assert error.fault is fault
    assert HOST_NAME not in str(error)


def test_a_real_exhausted_arena_is_out_of_memory():
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({"max_mem": 2**22}))
    options = ort.SessionOptions()
    options.add_session_config_entry("session.use_env_allocators", "1")
    session = OrtSession(FILL, options, "cpu", ["CPUExecutionProvider"])
    assert session.run(["y"], {"n": np.array([4])})[0].shape == (4,)
    with pytest.raises(SessionError) as caught:
        session.run(["y"], {"n": np.array([2**24])})
    assert caught.value.fault is Fault.OUT_OF_MEMORY


def test_a_models_own_failure_keeps_its_cause_and_loses_the_cpp(tmp_path):
    file = tmp_path / "m.onnx"
    file.write_bytes(parse("g (float[N] x) => (y) <int64[2] s = {2, 2}> { y = Reshape (x, s) }").SerializeToString())
    with pytest.raises(SessionError, match="cannot be reshaped") as caught:
        OrtRuntime().open_cpu(file, 1).run(["y"], {"x": np.zeros(3, np.float32)})
    assert caught.value.fault is Fault.MODEL
    assert not any(noise in str(caught.value) for noise in ("ONNXRuntimeError", ".h:", "::"))


def test_asking_for_a_card_that_is_not_there_is_never_a_quiet_cpu(tmp_path):
    (tmp_path / "m.onnx").write_bytes(FILL)
    with pytest.raises(SessionError):
        OrtRuntime().open_gpu(tmp_path / "m.onnx", 999, None, tf32=False)


def test_a_gpu_session_is_pinned_capped_and_exact():
    options = cuda_options(3, memory_mb=2, tf32=False)
    assert (options["device_id"], options["gpu_mem_limit"], options["use_tf32"]) == ("3", "2097152", "0")
    assert "gpu_mem_limit" not in cuda_options(0, memory_mb=None, tf32=True)
