"""The KV pool, the prefix indexes over it, and eviction policies. Holds no tensors."""
