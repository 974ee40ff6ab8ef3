"""Ensembles: models that pass tensors through other models."""
