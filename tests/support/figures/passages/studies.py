"""The simulated studies beyond the paper: policies, routers, disaggregation, architectures and fidelity."""

import re
from statistics import geometric_mean

from sglang_repro.results.cells import grouped
from tests.support.figures.published import having, the
from tests.support.figures.wording import bold, code, per_cent, span, table

TRACES = {"tau_bench": "tau-bench", "weka": "WEKA", "lmcache": "LMCache", "mooncake": "Mooncake"}
MODELS = {"dense": "Llama-3.1-8B", "windowed": "Gemma-3-4B", "hybrid": "Qwen3.5-27B"}


def eviction_policies(results):
    cells, rows, rates = results.sweep("policies_eviction"), [], {}
    for (trace, pool), own in grouped(cells, lambda cell: (_trace(cell), _set(cell, "kv_tokens"))).items():
        hits = rates[trace, pool] = {_set(cell, "eviction"): 100 * cell.metrics["hit_rate"] for cell in own}
        foreseeing = {"belady", "next_use"} if trace == "Mooncake" else {"belady"}
        fair = [round(rate, 1) for name, rate in hits.items() if name not in foreseeing]
        workload = own[0].config["workload"]
        scaled = f", ÷ {workload['shrink']}, {workload['speed']}x as fast" if "shrink" in workload else ""
        row = {"Trace": trace + scaled, "Pool, in tokens": f"{pool:,}"}
        for name, rate in hits.items():
            is_best = round(rate, 1) == max(fair) > min(fair)
            row[code(name)] = f"{rate:.1f} †" if name in foreseeing else bold(f"{rate:.1f}", is_best)
        rows.append(row)
    yield table(rows)
    results.expect(any(one["ttl"] > one["belady"] for one in rates.values()), "`ttl` can beat `belady`")
    results.expect(any(one["adaptive"] < one["lru"] for one in rates.values()), "`adaptive` can lose to LRU")
    schedules = [100 * cell.metrics["hit_rate"] for cell in results.sweep("policies_schedule")]
    yield f"""† knows the future, as a replay says when a conversation ends and a chat's user never does. The
        best of the others is bold. `ttl` can beat `belady`, because a hold also keeps newcomers out. On
        tau-bench the schedules are within {max(schedules) - min(schedules):.1f} points of each other. The
        runs reach {span((cell.figure("roofline.share") for cell in cells), per_cent)} of
        [the roofline](results.md#metrics)."""


def routers(results):
    cells = results.sweep("routers_mooncake", "routers_weka", "routers_tau_bench")
    rows, by_router = {}, grouped(cells, lambda cell: _set(cell, "router"))
    for name, own in by_router.items():
        row, slower = {"Router": code(name)}, []
        for cell in own:
            ours = the(results.sweep(cell.sweep), router="prefix")
            mean, p99 = (1000 * cell.metrics["ttft_s"][key] for key in ("mean", "p99"))
            title = f"{_trace(cell)}, {_set(cell, 'replicas')} replicas"
            row[title] = f"{mean:,.0f}, {p99:,.0f} ({cell.metrics['hit_rate']:.0%})"
            slower += [cell.metrics["ttft_s"][key] / ours.metrics["ttft_s"][key] for key in ("mean", "p99")]
        rows[geometric_mean(slower), name] = row | {"All": f"{geometric_mean(slower):.2f}"}
    yield table([rows[key] for key in sorted(rows)])


def disaggregation(results):
    def set_up(cell):
        if count := _set(cell, "prefill_replicas"):
            return f"{count} replicas prefill, `kv_link={_set(cell, 'kv_link') / 1e9:g}e9`"
        return f"Chunked, `step_tokens={_set(cell, 'step_tokens')}`"

    rows, winners = {}, {}
    for limit in ("tpot", "ttft"):
        cells = results.sweep(sweep := f"disaggregation_tight_{limit}")
        target = "{ttft:g} s to the first token, {tpot:g} s a token".format(**cells[0].config["target"])
        winners[limit] = best = max(cells, key=lambda cell: cell.metrics["goodput"])
        for cell in cells:
            row = rows.setdefault(set_up(cell), {"Set-up": set_up(cell)})
            row[f"[{target}](../results/report/{sweep}.png)"] = bold(
                f"{cell.metrics['goodput']:.1f}", cell is best
            )
    yield table(list(rows.values()))
    chunks = [
        cell for cell in results.sweep("disaggregation_tight_tpot") if not _set(cell, "prefill_replicas")
    ]
    behind = 1 - max(cell.metrics["goodput"] for cell in chunks) / winners["tpot"].metrics["goodput"]
    results.expect(_set(winners["tpot"], "prefill_replicas"), "disaggregation wins")
    results.expect(
        not _set(winners["ttft"], "prefill_replicas"), "it loses where the first token must be quick"
    )
    yield f"""On these long prompts, disaggregation wins where the limit on each token is tight, and small
        chunks are {behind:.0%} behind it. It loses where the first token must be quick, and wherever the link
        cannot keep up."""


def architectures(results):
    rows, hits = [], {}
    for kind, model in MODELS.items():
        cells = results.sweep(f"architectures_{kind}")
        uncached = f"{the(cells, cache='none').metrics['ttft_s']['mean']:.2f} s"
        for checkpoints, own in grouped(
            having(cells, cache="radix"), lambda one: _set(one, "checkpoints")
        ).items():
            row = {"Model": f"{model}, {kind}", "`checkpoints`": code(checkpoints), "No cache": uncached}
            for cell in own:
                rate = hits[kind, checkpoints, _set(cell, "kv_tokens")] = cell.metrics["hit_rate"]
                row[f"{_set(cell, 'kv_tokens'):,} tokens"] = (
                    f"{rate:.0%}, {cell.metrics['ttft_s']['mean']:.2f} s"
                )
            rows.append(row)
    yield table(rows)
    dense, windowed, hybrid = (hits[kind, "auto", 16000] for kind in MODELS)
    results.expect(windowed > dense, "freed windows make a small pool go further")
    results.expect(
        hybrid < hits["hybrid", "auto", 48000] < dense, "a hybrid needs a pool several times as large"
    )
    optimum = the(results.sweep("architectures_dense"), kv_tokens=48000).metrics["optimal_hit_rate"]
    yield f"""The optimal hit rate is {optimum:.1%}, and the runs without a cache have the largest pool. Freed
        windows make a small pool go further, though these conversations are only a few windows long. A hybrid
        needs a pool several times as large as a dense model's, since each conversation's three checkpoints
        outweigh its own keys."""


def simulator_error(results):
    report, rows = results.study("fidelity"), []
    fits = {
        "left out": "The other models, which is what results quote",
        "as shipped": "All models, as shipped",
    }
    for fit, name in fits.items():
        cases, *errors = re.search(rf"\| all \| {fit} \| (.*) \|", report)[1].split(" | ")[:4]
        titles = ["The engine's overheads were fitted to", "End to end", "A token", "First token"]
        rows.append(dict(zip(titles, [name, *errors], strict=True)))
    yield f"""These are median errors on {cases} measured servers at a fixed concurrency, with each model and
        card weighing the same:"""
    yield table(rows)


def _set(cell, name):
    return cell.config["system"].get(name)


def _trace(cell):
    return TRACES[cell.config["workload"].get("path", "tau_bench").rpartition("/")[2]]
