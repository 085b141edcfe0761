"""Synthetic text of a given length."""

import random

# Each is one token in the common tokenizers, so a length in words is a length in tokens.
WORDS = """
time year way day man thing life child world school state family group country problem hand part place
case week system program question work night point home water room mother area money story fact month book
eye job word side kind head house service friend power hour game line end law car city name team idea body
back face level office door health art war history party result change morning reason
""".split()  # noqa: SIM905


def words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(WORDS, k=count))


def sentences(rng: random.Random, tokens: int) -> str:
    return " ".join(f"The {words(rng, 10)}." for _ in range(max(1, tokens // 12)))


def token_estimate(text: str) -> int:
    """A workload knows no tokenizer, and must give every system the same limit."""
    return max(1, round(len(text) / 4))
