"""Discovery. The driver is a stand-in here, since its faults cannot be had on demand."""

import os

import onnxruntime as ort
import pytest

from service.runtime import cuda
from service.runtime.cpus import usable_cpus
from service.runtime.usage import read_usage


class Driver:
    def __init__(self, version=13000, cards=1, init_status=0):
        self.cuInit = lambda flags: init_status
        self.cuDriverGetVersion = lambda out: _give(out, version)
        self.cuDeviceGetCount = lambda out: _give(out, cards)
        self.cuDeviceGet = _give
        self.cuDeviceTotalMem_v2 = lambda out, card: _give(out, 2**33)
        self.cuDeviceGetAttribute = lambda out, which, card: _give(out, {75: 8, 76: 6}[which])
        self.cuGetErrorString = lambda status, out: _give(out, b"driver mismatch")
        self.cuDeviceGetName = lambda out, size, card: setattr(out, "value", b"Card") or 0
        self.cuDeviceGetUuid = lambda out, card: setattr(out, "raw", bytes([card]) * 16) or 0


def _give(out, value):
    out.contents.value = value
    return 0


@pytest.fixture
def discover(monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: [cuda.PROVIDER])
    monkeypatch.setattr(ort, "cuda_version", "13.0", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def with_driver(driver, missing=()):
        def load(name):
            if name in missing:
                raise OSError(name)
            return driver

        return cuda.discover(load)

    return with_driver


def test_each_card_is_listed(discover):
    hardware = discover(Driver(cards=2))
    assert hardware.cuda_problem is None
    second = hardware.gpus[1]
    assert (second.device, second.name, second.memory_mb, second.compute_capability) == ("cuda:1", "Card", 8192, "8.6")
    assert second.uuid == "GPU-01010101-0101-0101-0101-010101010101"


@pytest.mark.parametrize(
    ("driver", "missing", "cause"),
    [
        (Driver(), ["libcuda.so.1"], "--gpus all"),
        (Driver(init_status=100), [], "finds no card"),
        (Driver(init_status=803), [], "cuInit failed with error 803 (driver mismatch)"),
        (Driver(version=12080), [], "supports CUDA 12.8, but onnxruntime needs CUDA 13"),
        (Driver(), ["libcublas.so.13"], "libcublas.so.13 cannot be loaded"),
    ],
)
def test_unusable_cuda_says_exactly_why(discover, driver, missing, cause):
    assert cause in discover(driver, missing).cuda_problem


def test_hidden_cards_point_at_the_variable(discover, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA_VISIBLE_DEVICES is ''" in discover(Driver(init_status=100)).cuda_problem


def test_the_cpu_wheel_is_named_as_the_cause(discover, monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CPUExecutionProvider"])
    assert "no CUDA support" in discover(Driver()).cuda_problem


@pytest.mark.gpu
def test_the_driver_and_nvml_describe_the_same_card():
    gpu = cuda.discover().gpus[0]
    assert 0 <= read_usage(gpu).memory_used_mb < 2 * gpu.memory_mb


@pytest.mark.parametrize(
    ("groups", "files", "cpus"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "max 100000"}, 4),
        ("3:cpu,cpuacct:/x", {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_cpus_are_the_least_of_affinity_and_quotas(tmp_path, monkeypatch, groups, files, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16), raising=False)
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{key}": files[key] for key in files}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cpus(tmp_path) == cpus
