"""Reads onnxruntime's errors. Its exception classes say too little, so only the text can tell."""

import re

from service.runtime.session import Fault, SessionError

_LIBRARY_FAILURE = re.compile(r"\b(CUDA|CUBLAS|CUDNN(?:_FE)?|CUFFT|CURAND) failure (-?\d+): ([^;]*)")
# Kernels that check their own launch report a name where the others report a number.
_LAUNCH_FAILURE = re.compile(r"\bCUDA error (cudaError\w+)")
_MISSING_LIBRARY = re.compile(r"\bcu(DNN|FFT) is unavailable")
_ARENA_EXHAUSTED = re.compile(r"Failed to allocate memory|Available memory of|bad_alloc|Cannot allocate memory")

_CUDA_ERRORS = {
    Fault.OUT_OF_MEMORY: {2: "MemoryAllocation"},
    Fault.DEVICE_LOST: {
        46: "DevicesUnavailable",
        100: "NoDevice",
        101: "InvalidDevice",
        214: "ECCUncorrectable",
        220: "NvlinkUncorrectable",
        709: "ContextIsDestroyed",
        999: "Unknown",
    },
    Fault.STICKY_ERROR: {
        226: "Contained",
        700: "IllegalAddress",
        702: "LaunchTimeout",
        710: "Assert",
        714: "HardwareStackError",
        715: "IllegalInstruction",
        716: "MisalignedAddress",
        717: "InvalidAddressSpace",
        718: "InvalidPc",
        719: "LaunchFailure",
        721: "TensorMemoryLeak",
        810: "MpsClientTerminated",
    },
}
_CUDA_FAULTS = {
    key: fault
    for fault, errors in _CUDA_ERRORS.items()
    for number, name in errors.items()
    for key in (str(number), f"cudaError{name}")
}

# Status prefixes, C++ file names and function signatures, and the paths of our own files.
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : "
    r"|Load model from .*? failed:"
    r"|\S+\.(?:cc|h|cu|cpp):\d+ (?:[^()]*?::[^()]*\([^()]*\)(?: const)?(?: \[with [^\]]*\])?|\S+) "
    r"|(?<=[\s\"'\[])/\S*/(?=[0-9a-f]{64})"
)
_LONGEST_MESSAGE = 600


def translate(error: BaseException, on_gpu: bool) -> SessionError:
    text = str(error)
    if on_gpu:
        # Only these groups are kept: the rest of such a message holds the host's name.
        if failure := _LIBRARY_FAILURE.search(text):
            library, number, meaning = failure.groups()
            fault = _CUDA_FAULTS.get(number) if library == "CUDA" else None
            if re.search("alloc(ation)?[_ ]failed", meaning, re.IGNORECASE):
                fault = Fault.OUT_OF_MEMORY
            return SessionError(fault or Fault.DRIVER_ERROR, f"{library} error {number}: {meaning.strip()}")
        if failure := _LAUNCH_FAILURE.search(text):
            return SessionError(_CUDA_FAULTS.get(failure[1], Fault.DRIVER_ERROR), failure[0])
        if failure := _MISSING_LIBRARY.search(text):
            return SessionError(Fault.DRIVER_ERROR, f"{failure[0]}; install ortserve's cuda extra")
    if isinstance(error, MemoryError) or _ARENA_EXHAUSTED.search(text):
        return SessionError(Fault.OUT_OF_MEMORY, "out of memory")
    return SessionError(Fault.MODEL, tidy(text.partition("; hostname=")[0]))


def tidy(text: str) -> str:
    return " ".join(_NOISE.sub("", text[: 8 * _LONGEST_MESSAGE]).split())[:_LONGEST_MESSAGE].rstrip(".")
