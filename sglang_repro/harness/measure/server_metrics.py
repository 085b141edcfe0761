"""What a server's Prometheus metrics say of its queue and its cache, sampled during a run."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from sglang_repro.protocol import BackendError
from sglang_repro.protocol.urls import without_credentials

INTERVAL_S, MOST_SAMPLES = 0.5, 600
# For each figure: its name on vLLM, on SGLang, and on our own server.
GAUGES = {
    "waiting": ("vllm:num_requests_waiting", "sglang:num_queue_reqs", "sglang_queue_length"),
    "running": ("vllm:num_requests_running", "sglang:num_running_reqs", "sglang_running_sequences"),
    "kv_usage": ("vllm:kv_cache_usage_perc", "sglang:token_usage", "sglang_kv_pool_usage"),
}
COUNTERS = {
    "preemptions": ("vllm:num_preemptions", "sglang:num_retracted_requests", "sglang_preemptions"),
    "prompt_tokens": ("vllm:prefix_cache_queries", "sglang:prompt_tokens", "sglang_prompt_tokens"),
    "cached_tokens": ("vllm:prefix_cache_hits", "sglang:cached_tokens", "sglang_cached_tokens"),
}
_FIGURES = {name: figure for figure, names in (GAUGES | COUNTERS).items() for name in names}

ServerSample = dict[str, float | None]
"""Each figure, and the time as `at`. Counters count from the first sample."""


@contextmanager
def watch_server(system: Any, url: str | None) -> Iterator[list[ServerSample]]:
    """The list is filled on leaving. A reading that fails meanwhile leaves a gap."""
    samples: list[ServerSample] = []
    if url is None:
        yield samples
        return
    if not hasattr(system, "fetch"):
        raise ValueError("system.metrics_url is for a running server, such as system=openai")

    def read() -> tuple[float, dict[str, float]]:
        if not (figures := read_figures(system.fetch(url))):
            raise ValueError(f"{without_credentials(url)} has none of vLLM's, SGLang's or our own metrics")
        return time.perf_counter(), figures

    def poll() -> None:
        is_last = False
        while not is_last:
            is_last = is_over.wait(INTERVAL_S)
            with suppress(BackendError, ValueError):
                readings.append(read())

    readings, is_over = [read()], threading.Event()
    (thread := threading.Thread(target=poll, name="metrics", daemon=True)).start()
    try:
        yield samples
    finally:
        is_over.set()
        thread.join()
        samples += _as_samples(readings)


def read_figures(text: str) -> dict[str, float]:
    """Over all the replicas behind that address: the mean of the pools' use, and else the sum."""
    lines = "\n".join(line for line in text.splitlines() if line.startswith(tuple(_FIGURES)))
    values = defaultdict(list)
    for family in text_string_to_metric_families(lines):
        for name, labels, value, *_ in family.samples:
            # The ranks of one replica may each repeat its figures.
            is_first_rank = labels.get("pp_rank", "0") == "0" and (
                labels.get("tp_rank", "0") == "0" or "dp_rank" in labels
            )
            if is_first_rank and (figure := _FIGURES.get(name.removesuffix("_total"))):
                values[figure].append(value)
    return {name: sum(all_) / (len(all_) if name == "kv_usage" else 1) for name, all_ in values.items()}


def _as_samples(readings: list[tuple[float, dict[str, float]]]) -> list[ServerSample]:
    """A missing counter is 0 if a later reading has it: SGLang lists one only once it has counted."""
    first, last = readings[0][1], readings[-1][1]
    return [
        {"at": at}
        | {name: figures.get(name) for name in GAUGES}
        | {name: figures.get(name, 0) - first.get(name, 0) if name in last else None for name in COUNTERS}
        for at, figures in [*readings[: -1 : 1 + len(readings) // MOST_SAMPLES], readings[-1]]
    ]
