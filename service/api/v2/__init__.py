"""The Open Inference Protocol: what both of its transports share, and its routes under /v2."""
