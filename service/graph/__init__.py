"""Pure functions on ONNX graphs. The only importer of onnx."""
