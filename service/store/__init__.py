"""Immutable files and versioned records, in a folder or a bucket."""
