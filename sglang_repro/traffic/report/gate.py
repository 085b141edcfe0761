"""Whether a log's prompts have become dearer than a baseline's, by the results of `explain`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sglang_repro.inputs.checkpoint import read_json
from sglang_repro.traffic.engines.rules import READ_PRICE

FREE_GROWTH = 32
"""So many tokens may be added to each prompt, which is a sentence or two."""

Result = dict[str, Any]


def read_baseline(path: Path) -> Result:
    baseline = read_json(path)
    try:
        _per_request(baseline, "billed_tokens" in baseline, False)
        if 0 <= baseline["optimal_hit_rate"] <= 1:
            return baseline | {"kinds": {one["kind"] for one in baseline["findings"] if one["requests"]}}
    except (KeyError, TypeError, ZeroDivisionError):
        pass
    raise ValueError(f"{path} is not the output of explain --json, for a log with prompts")


def regressions(result: Result, baseline: Result, tolerance: float) -> Iterator[str]:
    """`tolerance` is a share of the cost with no cache, so at equal lengths it is one of the hit rate."""
    has_rules = "billed_tokens" in baseline
    is_priced = bool(has_rules and baseline["cost"] and result["currency"] == baseline["currency"])
    was, tokens_before, price = _per_request(baseline, has_rules, is_priced)
    now, tokens, _ = _per_request(result, has_rules, is_priced)
    growth = min(max(0, tokens - tokens_before), FREE_GROWTH)
    is_dearer = now - was > price * (tolerance * tokens_before + growth)
    if is_dearer:
        key = "engine_hit_rate" if has_rules else "optimal_hit_rate"
        yield (
            f"a request's prompt costs {now / was - 1:.0%} more: it went from {tokens_before:,.0f} to "
            f"{tokens:,.0f} tokens, and the hit rate from {baseline[key]:.1%} to {result[key]:.1%}"
        )
    for finding in result["findings"]:
        is_value, is_new = finding["kind"] in ("timestamp", "id"), finding["kind"] not in baseline["kinds"]
        # A steady value is a finding only if the baseline lacks it, and an old baseline lists none.
        if (is_new and (is_dearer or is_value)) if finding["requests"] else (is_value and has_rules):
            yield f"{finding['summary']}: {finding['excerpt']!r}"


def _per_request(result: Result, has_rules: bool, is_priced: bool) -> tuple[float, float, float]:
    """A prompt's cost and its tokens, and the price of an uncached token."""
    tokens, requests = result["prompt_tokens"], result["requests"]
    if is_priced:
        cost, whole = (result[name] - result["output_cost"] for name in ("cost", "cost_without_cache"))
    elif has_rules:
        cost, whole = result["billed_tokens"], tokens
    else:
        cost, whole = tokens * (1 - (1 - READ_PRICE) * result["optimal_hit_rate"]), tokens
    return cost / requests, tokens / requests, whole / tokens
