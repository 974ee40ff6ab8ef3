"""ortserve. Everything in this package is private: use the command line and the HTTP API."""

import os

# onnxruntime reads this on import, and every process of ours imports this package first.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

__version__ = "0.1.0"
