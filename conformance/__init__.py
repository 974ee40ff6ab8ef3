"""Sends the onnx package's node cases through a real server. docs/conformance.md gives the method."""

# Before anything imports onnxruntime: this turns its telemetry off.
import service  # noqa: F401
