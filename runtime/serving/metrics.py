"""Prometheus metrics, in a registry for each server."""

from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, generate_latest

from sglang_repro.protocol import Usage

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

    def record(self, usage: Usage) -> None:
        for name in _USAGE:
            self._add(name, 1 if name == "calls" else getattr(usage, name) or 0)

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
