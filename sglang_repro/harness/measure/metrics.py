"""From a repeat's records to its figures. What a system did not report is None, never zero."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import pairwise
from typing import Any, cast

from sglang_repro.harness.config import Target
from sglang_repro.harness.data.workload import Task
from sglang_repro.harness.load.driver import Repeat
from sglang_repro.harness.load.latency import inter_token_latency, latencies, spread
from sglang_repro.harness.load.latency_target import Attainment
from sglang_repro.protocol import CallRecord, Ceilings, Span, total_usage
from sglang_repro.results.averages import averaged
from sglang_repro.results.record import Metrics, RepeatRecord, Tokens, Work
from sglang_repro.traffic.cache.belady import offline_cached_tokens
from sglang_repro.traffic.cache.optimal import optimal_hit_rate, uses_of


def measure(
    repeat: Repeat,
    is_correct: Callable[[Task, Mapping[str, str]], bool] | None,
    peak_rss_mb: float | None,
    kv_tokens: int | None = None,
    target: Target | None = None,
) -> RepeatRecord:
    """Failed programs are counted, and their time is spent, but they add to no other figure."""
    succeeded = [outcome for outcome in repeat.outcomes if outcome.error is None]
    calls = [call for outcome in succeeded for call in outcome.calls]
    duration, served_s = repeat.duration_s, repeat.served_s
    tokens = token_counts(calls)
    in_model = sum(span.finished_at - span.started_at for span in repeat.passes)
    # With overlap, the wait for a pass is a span of its own, with no sequences.
    passes = [span.sequences for span in repeat.passes if span.sequences]
    per_replica = [count for name, count in repeat.work.items() if name.startswith("calls_on_replica_")]
    correct = None if is_correct is None else sum(is_correct(o.task, o.variables) for o in succeeded)
    work, optimum = repeat.work, optimal_hit_rate(call.reply for call in calls)
    attained = Attainment(target, repeat.outcomes) if target and target.limits_requests else None
    return {
        "complete": not repeat.interrupted,
        "metrics": {
            "duration_s": duration,
            "programs_per_s": _ratio(len(succeeded), served_s),
            "output_tokens_per_s": _ratio(tokens["output_tokens"], served_s),
            "hit_rate": _ratio(tokens["cached_tokens"], tokens["prompt_tokens"]),
            "host_hit_rate": _ratio(work.get("host_cached_tokens"), tokens["prompt_tokens"]),
            "optimal_hit_rate": optimum,
            "offline_hit_rate": offline_hit_rate(calls, kv_tokens),
            "batch_size": _ratio(sum(passes), len(passes)),
            "accuracy": _ratio(correct, len(succeeded)),
            "tree_share": _ratio(repeat.seconds_in.get("tree"), duration),
            "overhead_share": 1 - in_model / duration if in_model and duration else None,
            "roofline": roofline((), None, duration),  # Filled in once the machine has been probed.
            "peak_rss_mb": peak_rss_mb,
            **cast(Metrics, latencies(succeeded)),
            "itl_s": inter_token_latency(calls),
            "in_system_s": spread(outcome.in_system_s for outcome in succeeded),
            "goodput": _ratio(attained.met, served_s) if attained else None,
            "attainment": _ratio(attained.met, attained.requests) if attained else None,
            "graph_share": _ratio(work.get("graph_passes"), work.get("forward_passes")),
        },
        "counts": {
            "programs": len(repeat.outcomes),
            "failed": len(repeat.outcomes) - len(succeeded),
            "calls": len(calls),
            **tokens,
            **cast(Work, {name: repeat.work.get(name) for name in Work.__annotations__}),
            "calls_per_replica": per_replica or [len(calls)],
            "recomputed_tokens": _recomputed(tokens, optimum, work),
        },
    }


def add_costs(record: RepeatRecord, repeat: Repeat, price_per_hour: float) -> None:
    metrics, counts = record["metrics"], record["counts"]
    prompt, output = counts["prompt_tokens"], counts["output_tokens"]
    paid = price_per_hour * repeat.served_s / 3600 * 1e6
    if prompt is not None and output is not None:
        metrics["cost_per_million_tokens"] = _ratio(paid, prompt + output)
        metrics["cost_per_million_output_tokens"] = _ratio(paid, output)


def _recomputed(tokens: Tokens, optimum: float | None, work: Mapping[str, int]) -> int | None:
    """Prompt tokens that an unlimited cache would have had, and those that a preemption undid."""
    if optimum is None or tokens["prompt_tokens"] is None or tokens["cached_tokens"] is None:
        return None
    missed = round(optimum * tokens["prompt_tokens"]) - tokens["cached_tokens"]
    return max(missed, 0) + work.get("preempted_tokens", 0)


def offline_hit_rate(calls: Sequence[CallRecord], kv_tokens: int | None) -> float | None:
    """None unless the calls came one at a time, since only then is their order given."""
    ordered = sorted(calls, key=lambda call: call.started_at)
    if kv_tokens is None or any(a.finished_at > b.started_at for a, b in pairwise(ordered)):
        return None
    uses = [use for call in ordered for use in uses_of(call.reply) or ()]
    return _ratio(offline_cached_tokens(uses, kv_tokens), sum(use.prompt_tokens for use in uses))


def roofline(spans: Sequence[Span], ceilings: Ceilings | None, duration: float) -> dict[str, float | None]:
    """The limit is the sum, over the forward passes, of the time that the tighter ceiling allows each."""
    if ceilings is None or not spans:
        return dict.fromkeys(("operations", "bytes", "operations_per_s", "bytes_per_s", "limit_s", "share"))
    limit = sum(ceilings.least_seconds(span.operations, span.bytes) for span in spans)
    return {
        "operations": sum(span.operations for span in spans),
        "bytes": sum(span.bytes for span in spans),
        **asdict(ceilings),
        "limit_s": limit,
        "share": _ratio(limit, duration),
    }


def token_counts(calls: Sequence[CallRecord]) -> Tokens:
    usages = [call.reply.usage for call in calls]
    if any(usage.cached_tokens for usage in usages):  # Some servers leave out a count of 0.
        usages = [
            replace(one, cached_tokens=one.cached_tokens or 0) if one.prompt_tokens else one for one in usages
        ]
    return cast(Tokens, asdict(total_usage(usages)))


def medians(records: Sequence[Any]) -> Any:
    return averaged(records, statistics.median)


def _ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None
