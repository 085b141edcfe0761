"""What a lower precision costs: how far a system's next-token distributions are from those in float32."""

import hashlib
import math
from collections.abc import Sequence
from pydoc_data.topics import topics
from statistics import fmean

from sglang_repro.harness.config import factory
from sglang_repro.protocol import BackendError, GenerateRequest, SamplingParams, System, TokenLogprob
from sglang_repro.results.record import Quality

# Real prose that every installation has: passages of Python's reference manual.
TOPICS, TOKENS_EACH = ("objects", "naming", "exceptions", "import"), 257
LISTED = 20  # The most that all systems list.

Distribution = dict[int | None, float]
"""The likeliest tokens' probabilities."""


class Reference:
    """Our engine in float32, which runs once and is then shut down."""

    def __init__(self, model_path: str) -> None:
        settings = {"device": "cpu", "dtype": "float32", "kv_tokens": len(TOPICS) * TOKENS_EACH}
        own = {"_target_": "sglang_repro.runtime.engine.Engine", "model_path": model_path}
        with factory(own | settings)() as engine:
            length = min(TOKENS_EACH, engine.info().model["context_length"] - 1)
            texts = (" ".join(topics[name].split()) for name in TOPICS)
            self._passages = [tuple(engine.tokenizer.encode(text)[:length]) for text in texts]
            self._exact = _read(engine, self._passages)

    def compare(self, backend: System) -> Quality:
        pairs = list(zip(self._exact, _read(backend, self._passages), strict=True))
        return {
            "kl_divergence": fmean(divergence(*pair) for pair in pairs),
            "top1_agreement": fmean(_likeliest(exact) == _likeliest(other) for exact, other in pairs),
            "tokens": len(pairs),
            "fingerprint": hashlib.sha256(repr(self._passages).encode()).hexdigest()[:16],
        }


def divergence(exact: Distribution, other: Distribution) -> float:
    """In nats. The tokens that either leaves out count as one, so this is a little below the whole KL."""
    both = [(exact[token], other[token]) for token in exact.keys() & other.keys()]
    rest = (1 - sum(p for p, _ in both), 1 - sum(q for _, q in both))
    return sum(p * math.log(p / max(q, 1e-9)) for p, q in [*both, rest] if p > 0)


def _likeliest(distribution: Distribution) -> int | None:
    return max(distribution, key=distribution.__getitem__)


def _read(backend: System, passages: Sequence[tuple[int, ...]]) -> list[Distribution]:
    requests = (GenerateRequest(one, SamplingParams(0), True, 0, LISTED) for one in passages)
    entries: list[TokenLogprob] = []
    for call in list(map(backend.submit_generate, requests)):
        backend.clock.wait(call)
        entries += call.result().prompt_logprobs[1:]
    if any(math.isnan(one.logprob or 0) for entry in entries for one in entry.alternatives):
        raise BackendError(
            "its log-probabilities are NaN, so it does not compute this model at this precision"
        )
    return [{one.token: math.exp(one.logprob or 0) for one in entry.alternatives} for entry in entries]
