"""Hashes of prefixes, by which a policy knows one again after it has been evicted."""

BLOCKS_IN_POOL = 4096
"""Sets the size of a block, so that memory and time do not grow with the pool."""


def block_tokens(pool_tokens: int) -> int:
    return max(1, pool_tokens // BLOCKS_IN_POOL)


def block_hashes(keys: list[int], size: int) -> list[int]:
    """For each whole block, a hash of all the keys up to its end."""
    prefix = 0
    return [prefix := hash((prefix, block)) for block in zip(*[iter(keys)] * size, strict=False)]
