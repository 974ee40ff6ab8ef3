"""Finds the files of a model, on disk or on the hub, and makes an upload of them."""
