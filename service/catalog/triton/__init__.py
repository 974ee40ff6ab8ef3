"""Triton's model configurations and repositories, in this server's terms."""
