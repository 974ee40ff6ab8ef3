"""What goes wrong in a Python model, as the server's errors, and the reverse."""

import signal
import sys
from collections.abc import Mapping
from typing import Any

from service.core.config import Config
from service.core.errors import Invalid, NotFound, ServiceError, Unavailable, quote
from service.sandbox.python.errors import TritonError

_LONGEST_MESSAGE = 4096
_CANNOT_START = "the Python model cannot start, since"
_KINDS: dict[int, type[ServiceError]] = {TritonError.NOT_FOUND: NotFound, TritonError.UNAVAILABLE: Unavailable}
# The packages whose name is not that of their module.
_PACKAGES = {
    "cv2": "opencv-python-headless",
    "PIL": "pillow",
    "sklearn": "scikit-learn",
    "skimage": "scikit-image",
    "yaml": "pyyaml",
}


def interpreter_of(config: Config) -> str:
    return config.python_interpreter or sys.executable


def text_of(value: object) -> str:
    """A text from the process, cut short and safe to encode."""
    return str(value)[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode()


def request_failure(fields: Mapping[str, Any]) -> ServiceError:
    message = text_of(fields["error"])
    if "exception" not in fields:
        # The model wrote it for its callers, who may parse it.
        return _KINDS.get(fields["code"], Invalid)("run_failed", message)
    if fields["missing"]:
        return Invalid("run_failed", f"the model fails ({message}); install that package for `python_interpreter`")
    return Invalid("run_failed", f"the model fails on these inputs ({message}); check their values and shapes")


def start_failure(fields: Mapping[str, Any], config: Config) -> ServiceError:
    if module := fields["missing"]:
        module = text_of(module)
        package = _PACKAGES.get(top := module.partition(".")[0], top)
        return cannot_start(
            f"it imports {quote(module)}, which {interpreter_of(config)} lacks",
            f"install the package ({quote(package)}, or whichever provides it) there, "
            "or set python_interpreter to a Python that has it",
        )
    place = f"at {text_of(fields['traceback'][-1])}" if fields["traceback"] else "as it starts"
    message = text_of(fields["error"])
    remedy = "correct it and load it again"
    # A refused file is named after the colon, and a refused port is not.
    if "Permission denied: " in message:
        remedy += "; a new file or folder beside or above a key file or the config file cannot be read, so use another"
    elif "Permission denied" in message or "onnect" in message:
        remedy += "; if it needs the network, see python_ports and python_variables"
    # The model's own words go into the context, which is never taken for a remedy.
    return Invalid("python_failed", f"{place}; {remedy}").within(f"{_CANNOT_START} it raises {message}")


def cannot_start(cause: str, remedy: str) -> Invalid:
    return Invalid("python_failed", f"{_CANNOT_START} {cause}; {remedy}")


def process_lost(cause: str) -> Unavailable:
    return Unavailable("python_unavailable", f"the model's process {cause}; it is being replaced, so try again")


def describe_status(status: int) -> str:
    if status >= 0:
        return f"exited with the status {status}"
    return f"was ended by signal {-status} ({signal.strsignal(-status)})"


def as_triton_error(error: ServiceError) -> dict[str, Any]:
    code = next((code for code, kind in _KINDS.items() if isinstance(error, kind)), None)
    other = TritonError.INVALID_ARG if isinstance(error, Invalid) else TritonError.INTERNAL
    return {"error": error.message, "code": other if code is None else code}
