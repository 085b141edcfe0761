"""The table that ends a run."""

from typing import cast

from rich.table import Table
from rich.text import Text

from sglang_repro.harness.measure.records import counts_in_medians
from sglang_repro.protocol import NO_CACHED_TOKENS
from sglang_repro.results.cells import known, precision_of, quality_of, simulation_error_of, tokens_of
from sglang_repro.results.record import FAULT_COUNTS, Result, Spread


def summary_table(result: Result) -> Table:
    metrics, counts = result["metrics"], result["counts"]
    system, workload = result["system"], result["workload"]
    rates = [known(one["metrics"]["programs_per_s"]) for one in result["repeats"] if counts_in_medians(one)]
    is_median = len(rates) > 1 and "warm" not in result
    spread = f" (median of {len(rates)}; {min(rates):.3g} to {max(rates):.3g})" if is_median else ""
    kernels = system["kernels"] and " ".join(
        filter(None, [system["kernels"], system.get("instructions"), "kernels"])
    )
    cache = system.get("cache") and f"{system['cache']} cache"
    data = "synthetic sample" if workload["data_source"] == "sample" else f"{workload['data_source']} data"
    failed, retried, lost = (
        sum(cast(int, repeat["counts"].get(name) or 0) for repeat in result["repeats"])
        for name in FAULT_COUNTS
    )
    faults = (
        f"{failed} failed"
        + f", {retried} calls retried" * bool(retried)
        + f", {lost} replicas lost" * bool(lost)
    )
    config = result["config"]
    mode = f"{config['mode']} mode" + (f" at {config['rate']:g} a second" if config["rate"] else "")
    hit_rate, optimum = (_show(metrics[name], ".1%") for name in ("hit_rate", "optimal_hit_rate"))
    rows = {
        "Workload": f"{workload['name']}, {workload['size']} programs, {data}, {mode}",
        "System": ", ".join(filter(None, [system["label"], kernels, precision_of(result), cache])),
        "Model": result["model"]["path"]
        + (", random weights" if result["model"].get("random_weights") else ""),
        "Status": f"{result['status']}, {faults}",
        "Throughput": f"{_show(metrics['programs_per_s'], '.3g')} programs/s{spread}",
        "Output": f"{_show(metrics['output_tokens_per_s'], '.1f')} tokens/s",
        "Latency": _times(metrics["latency_s"]),
        "First token": _times(metrics["ttft_s"]),
        "Between tokens": _times(metrics["itl_s"]),
        "Hit rate": f"{hit_rate} (optimum {optimum})",
        "Accuracy": _show(metrics["accuracy"], ".1%"),
        "Tokens": ", ".join(f"{_show(count, ',')} {kind}" for kind, count in tokens_of(result).items()),
        "Peak memory": "n/a" if metrics["peak_rss_mb"] is None else f"{metrics['peak_rss_mb']:,.0f} MB",
    }
    if (limit := metrics["roofline"])["share"] is not None:
        flops, size = (known(limit[name]) / 1e9 for name in ("operations_per_s", "bytes_per_s"))
        ceilings = f"{flops:,.0f} GFLOP/s and {size:,.0f} GB/s"
        warnings = zip(result["warnings"], result["warning_kinds"], strict=True)
        notes = [text for text, kind in warnings if kind == "ceilings"]
        rows["Roofline"] = "\n".join([f"{limit['share']:.0%} of the limit that {ceilings} set", *notes])
    rows |= _of_load(result)
    if len(counts["calls_per_replica"]) > 1:
        rows["Replicas"] = f"{', '.join(map(str, counts['calls_per_replica']))} calls"
    if counts["cached_tokens"] is None and "base_url" in config["system"]:
        rows["Hit rate"] = NO_CACHED_TOKENS
    if system.get("is_simulated"):
        rows["System"] += f", SIMULATED on {system['hardware']} as {system.get('engine', 'sglang')}"
        rows["System"] += simulation_error_of(result)
    if workload["stand_in"] and workload["data_source"] != "sample":
        rows["Stand-in"] = workload["stand_in"]
    if quality := quality_of(result):
        rows["Quality"] = quality
    if counts.get("drafted_tokens"):
        rows["Drafts"] = f"{counts['accepted_tokens']:,} of {counts['drafted_tokens']:,} guessed tokens held"
    if counts["jumped_tokens"]:
        rows["Jumps"] = (
            f"{counts['jumped_tokens']:,} tokens forced; {counts['forward_passes']:,} forward passes"
        )
    if guesses := (counts["speculation_hits"] or 0) + (counts["speculation_misses"] or 0):
        rows["Speculation"] = (
            f"{counts['speculation_hits']} of {guesses} guesses held; {counts['calls']} calls made"
        )
    table = Table(show_header=False)
    table.add_column()
    table.add_column(overflow="fold")
    for name, value in rows.items():
        table.add_row(name, Text(value))  # Text, so that brackets in a name are not read as markup.
    return table


def _of_load(result: Result) -> dict[str, str]:
    metrics, rows = result["metrics"], {}
    if warm := result.get("warm"):
        later = warm["metrics"]
        rows["Warm"] = (
            f"{_show(later['programs_per_s'], '.3g')} programs/s and {_show(later['hit_rate'], '.1%')} hits "
            "in the later repeats. The other figures are the first repeat's, which filled the cache"
        )
    if (goodput := metrics.get("goodput")) is not None:
        rows["Goodput"] = f"{goodput:.3g} requests/s; {_show(metrics['attainment'], '.1%')} met the target"
    if (cost := metrics.get("cost_per_million_tokens")) is not None:
        output = _show(metrics["cost_per_million_output_tokens"], ".3g")
        rows["Cost"] = f"{cost:.3g} for a million tokens, or {output} for a million output tokens"
    if host := metrics.get("host_hit_rate"):
        rows["Host tier"] = f"{host:.1%} of prompt tokens came back from host memory"
    if recomputed := result["counts"].get("recomputed_tokens"):
        rows["Recomputed"] = f"{recomputed:,.0f} tokens"
    if (matched := result["counts"].get("uncheckpointed_tokens")) is not None:
        rows["No checkpoint"] = f"{matched:,.0f} tokens matched, and were computed again"
    if (share := metrics.get("graph_share")) is not None:
        rows["CUDA graphs"] = f"{share:.0%} of forward passes"
    return rows


def _show(value: float | None, form: str) -> str:
    return "n/a" if value is None else format(value, form)


def _times(spread: Spread) -> str:
    if spread["mean"] is None:
        return "n/a"
    return ", ".join(f"{name} {_show(value, '.3f')} s" for name, value in spread.items())
