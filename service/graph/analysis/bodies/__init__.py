"""Rewrites If, Loop and Scan into graphs that the proofs can follow node by node."""
