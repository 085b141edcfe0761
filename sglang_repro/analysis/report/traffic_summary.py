"""The result of `explain` in words."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any


def summary_lines(result: dict[str, Any]) -> Iterator[str]:
    yield from overview(result)
    for size, rates in result["hit_rate_by_page_size"].items():
        enough = next(
            n for n, rate in zip(result["cache_tokens"], rates, strict=True) if rate >= rates[-1] - 0.01
        )
        memory = f" ({enough * each / 1e9:,.3g} GB)" if (each := result["kv_bytes_per_token"]) else ""
        yield f"  pages of {size}: {rates[-1]:.1%}; within a point at {enough:,} tokens of cache{memory}"
    for rank, finding in enumerate(result["findings"], 1):
        saved = "" if finding["money_saved"] is None else f" That saves {money(finding['money_saved'])}."
        yield f"\n{rank}. {finding['summary']}: {finding['tokens_lost']:,} tokens lost."
        # Quoted, so that a log's control characters never reach the terminal.
        yield f"   At {place(finding, result)}: {finding['excerpt']!r}"
        also = "also " * (rank > 1)
        yield f"   The hit rate is {finding['hit_rate_if_fixed']:.1%} if you {also}{finding['fix']}.{saved}"
    if result["optimal_hit_rate"] is not None:
        yield "\n" * bool(result["findings"]) + after_all_fixes(result)


def overview(result: dict[str, Any]) -> Iterator[str]:
    yield f"{result['requests']:,} requests, {result['prompt_tokens']:,} prompt tokens"
    for name, spread in result["lengths"].items():
        yield f"  {name}s: median {spread['p50']:,}, p95 {spread['p95']:,}, longest {spread['max']:,} tokens"
    if result["optimal_hit_rate"] is None:
        yield "This log holds nothing on prefixes, so it has no hit rate. It can still be replayed."
    else:
        cost = "" if result["cost"] is None else f", at which the prompts cost {money(result['cost'])}"
        yield f"Attainable hit rate: {result['optimal_hit_rate']:.1%}{cost}"


def after_all_fixes(result: dict[str, Any]) -> str:
    if not result["findings"]:
        return "No findings."
    saved = sum(finding["money_saved"] or 0 for finding in result["findings"])
    worth = "" if result["cost"] is None else f", which saves {money(saved)}"
    return f"After all fixes the hit rate is {result['hit_rate_after_all_fixes']:.1%}{worth}."


def place(finding: dict[str, Any], result: dict[str, Any]) -> str:
    has_files = result["read"] and result["read"]["files"] > 1
    return f"{Path(finding['file']).name}, " * bool(has_files) + f"{result['counted_in']} {finding['line']}"


def money(amount: float) -> str:
    """In the prices' own currency."""
    return f"{amount:,.2f}" if abs(amount) >= 1 else f"{amount:.3g}"
