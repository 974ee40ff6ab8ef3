"""Graph surgery on onnx-ir. Each edit is a function that changes a `Draft`."""
