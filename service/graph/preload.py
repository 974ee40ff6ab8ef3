"""Does the set-up that libraries leave to first use. The fork server imports this, so no job repeats it."""

# numpy imports this package on first use, and the probes need it.
import numpy.random  # noqa: F401
import onnx.defs

# The first look-up registers the schemas of all operators.
onnx.defs.has("Identity")
