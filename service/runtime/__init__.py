"""Devices and sessions. The only importer of onnxruntime."""
