"""Prometheus metrics, in a registry for each server."""

from collections.abc import Mapping
from itertools import pairwise

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from sglang_repro.protocol import Generation, Scores

_GAUGES = {
    "cache_hit_rate": "Cached over all prompt tokens, since the start",
    "queue_length": "Sequences that wait to be admitted",
    "running_sequences": "Sequences in the running batch",
    "kv_tokens": "Slots in the KV pool",
    "kv_free_tokens": "Slots that hold nothing",
    "kv_evictable_tokens": "Slots that hold a cached prefix which no request is using",
    "kv_pool_usage": "The share of the pool that running requests hold",
}
_USAGE = {
    "calls": "Generations and scorings that finished",
    "prompt_tokens": "Their prompt tokens",
    "cached_tokens": "Their prompt tokens that came from the cache",
    "output_tokens": "Their output tokens",
}
_WORK = {
    "forward_passes": "Steps of the model",
    "computed_tokens": "Tokens that went through the model",
    "jumped_tokens": "Output tokens that a constraint forced, and that took no step of their own",
    "evicted_tokens": "Cached tokens that were dropped to make room",
    "preemptions": "Times that a running sequence was sent back to wait",
}
_TIMES = {
    "time_to_first_token": "From a call's arrival in the engine to its first token",
    "inter_token_latency": "Gaps between a call's tokens",
    "queue_time": "From a call's arrival in the engine to its admission",
}
_BUCKETS_S = [step / 10**places for places in range(3, -3, -1) for step in (1, 2, 5)]


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._gauges = {n: Gauge(f"sglang_{n}", about, registry=registry) for n, about in _GAUGES.items()}
        self._counters = {
            name: Counter(f"sglang_{name}", about, registry=registry)
            for name, about in (_USAGE | _WORK).items()
        }
        self._totals = dict.fromkeys(self._counters, 0)
        self._times = {
            name: Histogram(f"sglang_{name}_seconds", about, registry=registry, buckets=_BUCKETS_S)
            for name, about in _TIMES.items()
        }

    def record(self, reply: Generation | Scores) -> None:
        for name in _USAGE:
            self._add(name, 1 if name == "calls" else getattr(reply.usage, name) or 0)
        if reply.service is None:
            return
        self._times["queue_time"].observe(reply.service.queued_s)
        if isinstance(reply, Generation) and reply.first_token_at is not None:
            self._times["time_to_first_token"].observe(reply.first_token_at - reply.service.queued_at)
            for before, after in pairwise(reply.token_times):
                self._times["inter_token_latency"].observe(after - before)

    def render(self, stats: Mapping[str, int]) -> bytes:
        for name in _WORK:
            self._add(name, max(0, stats[name] - self._totals[name]))
        values = {
            "cache_hit_rate": self._totals["cached_tokens"] / max(self._totals["prompt_tokens"], 1),
            "queue_length": stats["waiting"],
            "running_sequences": stats["running"],
            "kv_tokens": stats["kv_tokens"],
            "kv_free_tokens": stats["free_tokens"],
            "kv_evictable_tokens": stats["evictable_tokens"],
            "kv_pool_usage": 1 - (stats["free_tokens"] + stats["evictable_tokens"]) / stats["kv_tokens"],
        }
        for name, value in values.items():
            self._gauges[name].set(value)
        return generate_latest(self._registry)

    def _add(self, name: str, amount: int) -> None:
        self._totals[name] += amount
        self._counters[name].inc(amount)
