"""Slow or untrusted work, done in a child process."""
