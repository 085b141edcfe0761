"""Decides what each forward pass computes. Holds no tensors."""
