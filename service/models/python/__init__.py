"""Triton's Python models, as the worker sees them. Their processes run `sandbox/python`."""
