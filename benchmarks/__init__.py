"""`make bench`. The method is in docs/performance.md."""

# Before anything here imports onnxruntime: this turns its telemetry off.
import service  # noqa: F401
