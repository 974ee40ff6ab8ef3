"""Immutable files and versioned records, in a folder."""
