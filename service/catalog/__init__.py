"""The use cases that change models, and the loading that follows the store."""
