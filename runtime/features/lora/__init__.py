"""LoRA adapters, several to a batch: y = W x + B A x, with each row's own B and A."""
