"""The result of `explain` in words."""

from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from sglang_repro.analysis.markup.markdown import printable

CAUSES = {
    "cached": "Read from the cache",
    "new_text": "New text",
    "engine_rules": "The engine's rules",
    "expiry": "Expiry",
    "other": "The rest, by which the log differs from the rules",
}
RATES = {
    "engine_hit_rate": "by those rules",
    "logged_hit_rate": "in the log",
    "optimal_hit_rate": "attainable",
}
MOST_GROUPS = 20


def summary_lines(result: dict[str, Any]) -> Iterator[str]:
    yield from overview(result)
    for size, rates in result["hit_rate_by_page_size"].items():
        enough = next(
            n for n, rate in zip(result["cache_tokens"], rates, strict=True) if rate >= rates[-1] - 0.01
        )
        memory = f" ({enough * each / 1e9:,.3g} GB)" if (each := result["kv_bytes_per_token"]) else ""
        yield f"  pages of {size}: {rates[-1]:.1%}; within a point at {enough:,} tokens of cache{memory}"
    if result["currency"]:
        yield "Cost: " + ", ".join(
            f"{money(result[key], result)} {what}" for key, what in costs(result).items()
        )
        yield f"  {outputs(result)}"
    for rank, finding in enumerate(result["findings"], 1):
        lost = f": {finding['tokens_lost']:,} tokens lost" * (finding["tokens_lost"] > 0)
        yield f"\n{rank}. {finding['summary']}{lost}."
        # Quoted, so that a log's control characters never reach the terminal.
        yield f"   At {place(finding, result)}: {finding['excerpt']!r}"
        yield f"   {advice(finding, result, rank)}"
        yield from (f"     {printable(detail)}" for detail in finding["details"])
    if result["optimal_hit_rate"] is not None:
        yield "\n" * bool(result["findings"]) + after_all_fixes(result)
    for rows in filter(None, (cause_rows(result), group_rows(result))):
        table = [list(rows[0]), *(list(row.values()) for row in rows)]
        first, *rest = (max(map(len, column)) for column in zip(*table, strict=True))
        yield ""
        yield from ("  ".join([name.ljust(first), *map(str.rjust, cells, rest)]) for name, *cells in table)


def overview(result: dict[str, Any]) -> Iterator[str]:
    yield f"{result['requests']:,} requests, {result['prompt_tokens']:,} prompt tokens"
    for name, spread in result["lengths"].items():
        yield f"  {name}s: median {spread['p50']:,}, p95 {spread['p95']:,}, longest {spread['max']:,} tokens"
    if result["optimal_hit_rate"] is None:
        yield "This log holds nothing on prefixes, so it has no hit rate. It can still be replayed."
    yield from (
        f"Cache: {rules}{'; --engine names another' * result['is_engine_implied']}"
        for rules in result["rules"]
    )
    if rates := [f"{result[key]:.1%} {what}" for key, what in RATES.items() if result[key] is not None]:
        yield f"Hit rate: {', '.join(rates)}"


def costs(result: dict[str, Any]) -> dict[str, str]:
    """The result's keys for costs, each with its name in words. None without prices."""
    fixed = "after all fixes" + ", at best" * any(finding["is_best_case"] for finding in result["findings"])
    names = {"cost": "today", "cost_without_cache": "with no cache", "cost_after_all_fixes": fixed}
    return names if result["currency"] else {}


def outputs(result: dict[str, Any]) -> str:
    if cost := result["output_cost"]:
        return f"The cache's writes are counted. Each cost includes {money(cost, result)} for outputs."
    return "The cache's writes are counted. Outputs are left out, for want of a price or a length."


def advice(finding: dict[str, Any], result: dict[str, Any], rank: int) -> str:
    if not finding["tokens_lost"] and not finding["money_saved"]:
        return f"{finding['fix'][0].upper()}{finding['fix'][1:]}."
    also = "also " * (rank > 1)
    rate = f"The hit rate is {finding['engine_hit_rate_if_fixed']:.1%} if you {also}{finding['fix']}."
    if (saved := finding["money_saved"]) is None:
        return rate
    verb = "adds" if saved < 0 else "saves at most" if finding["is_best_case"] else "saves"
    return f"{rate} That {verb} {money(abs(saved), result)}."


def after_all_fixes(result: dict[str, Any]) -> str:
    if not result["findings"]:
        return "No findings."
    return f"After all fixes the hit rate is {result['findings'][-1]['engine_hit_rate_if_fixed']:.1%}."


def cause_rows(result: dict[str, Any]) -> list[dict[str, str]]:
    return [
        {
            "Prompt tokens": CAUSES.get(cause, f"Finding: {cause.replace('_', ' ')}"),
            "Count": f"{tokens:,}",
            "Share": f"{tokens / result['prompt_tokens']:.1%}",
        }
        for cause, tokens in result["tokens_by_cause"].items()
        if tokens
    ]


def group_rows(result: dict[str, Any]) -> list[dict[str, str]]:
    groups = result["groups"]
    dearest = f" (the dearest {MOST_GROUPS} of {len(groups):,})" * (len(groups) > MOST_GROUPS)
    return [
        {
            f"By {result['by']}{dearest}": repr(name[:60])[1:-1],
            "Requests": f"{group['requests']:,}",
            "Prompt tokens": f"{group['prompt_tokens']:,}",
            **{
                f"Hits {what}": "" if group[key] is None else f"{group[key]:.1%}"
                for key, what in RATES.items()
                if result[key] is not None
            },
            **{what.capitalize(): money(group[key], result) for key, what in costs(result).items()},
        }
        for name, group in list(groups.items())[:MOST_GROUPS]
    ]


def place(finding: dict[str, Any], result: dict[str, Any]) -> str:
    has_files = result["read"] and result["read"]["files"] > 1
    return f"{Path(finding['file']).name}, " * bool(has_files) + f"{result['counted_in']} {finding['line']}"


def money(amount: float, result: dict[str, Any]) -> str:
    digits = f"{amount:,.2f}" if abs(amount) >= 1 else f"{Decimal(f'{amount:.3g}'):f}"
    return f"{digits} {result['currency']}"
