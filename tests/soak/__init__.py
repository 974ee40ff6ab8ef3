"""The soak: `make soak` runs it in full, and test_soak.py briefly."""
