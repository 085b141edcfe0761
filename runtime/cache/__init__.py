"""The KV pool, and the prefix indexes over it. Holds no tensors."""
