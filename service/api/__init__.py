"""HTTP: routes, keys and statuses. Knows no ONNX."""
