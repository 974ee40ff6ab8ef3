"""Tasks, which answer texts and images by wrapping a version's ONNX model."""
