"""Checkpoints, and the models that run them."""
