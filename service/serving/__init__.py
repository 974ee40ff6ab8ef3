"""The hot path. All of its state belongs to the event loop; only runs leave it."""
