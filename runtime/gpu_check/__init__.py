"""`scripts/gpu-check`: the kernels against the reference, and then the engine's speed on random weights."""
