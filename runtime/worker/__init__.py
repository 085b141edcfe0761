"""Runs a schedule batch on one device: the model runner, the sampler, and what they need."""
