"""The options of one onnxruntime run."""

from typing import Any

import onnxruntime as ort

from service.runtime.session import Cancellation

# Failures reach us as exceptions; onnxruntime's own log would only break the form of ours.
FATAL_ONLY = 4


def run_options(cancellation: Cancellation | None) -> Any:
    options = ort.RunOptions()
    options.log_severity_level = FATAL_ONLY
    if cancellation is not None:
        cancellation.when_requested(lambda: setattr(options, "terminate", True))
    return options
