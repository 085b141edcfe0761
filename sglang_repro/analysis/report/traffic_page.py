"""The page of `explain`: its findings, the hit rate against the cache's size, and the prefix tree."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from sglang_repro.analysis.markup.html import Section, as_png, render_page
from sglang_repro.analysis.report import traffic_summary as words

TITLE, TITLE_OF_LENGTHS = "Why these prompts miss the cache", "A log of lengths"
TITLE_WITHIN = 1024


def is_traffic_page(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(TITLE_WITHIN)
    titles = (f"<title>{title}</title>".encode() for title in (TITLE, TITLE_OF_LENGTHS))
    return head.startswith(b"<!doctype html>") and any(title in head for title in titles)


def traffic_page(result: dict[str, Any], read: Sequence[str], *, keep_text: bool) -> str:
    findings = [
        {
            "Finding": f"{rank}. {finding['summary']}",
            "Tokens lost": f"{finding['tokens_lost']:,}",
            "Fix": "\n".join([finding["fix"], *finding["details"]]),
            "Hit rate if fixed, with those above": f"{finding['engine_hit_rate_if_fixed']:.1%}",
            **{
                title: "" if finding[key] is None else words.money(finding[key], result)
                for title, key in (("Saves", "money_saved"), ("Cost then", "cost_if_fixed"))
                if result["currency"]
            },
            "At": words.place(finding, result),
            **({"Excerpt": finding["excerpt"]} if keep_text else {}),
        }
        for rank, finding in enumerate(result["findings"], 1)
    ]
    lines = [*read, *words.overview(result), *(f"Warning: {warning}" for warning in result["warnings"])]
    totals = [
        Section(
            "What was read", rows=[{f"With the tokenizer of {result['tokenizer']}": one} for one in lines]
        ),
        *[Section(f"By {result['by']}", rows=words.group_rows(result))] * bool(result["groups"]),
    ]
    if result["optimal_hit_rate"] is None:
        return render_page(TITLE_OF_LENGTHS, [_opening(result), *totals] if result["currency"] else totals)
    return render_page(
        TITLE,
        [
            _opening(result),
            Section("Findings", words.after_all_fixes(result), rows=findings),
            Section("Where the prompt tokens go", rows=words.cause_rows(result)),
            *totals,
            Section(
                "Hit rate against cache size",
                "One request at a time, in order, with LRU eviction.",
                as_png(_curves(result)),
            ),
            Section(
                "The prefix tree",
                "A box is a run of tokens, as tall as the number of requests that share it. "
                "Branches with under 0.5% of the requests are left out. "
                "A red number is a finding, at the token where one request that has it parts from the cache.",
                as_png(_tree(result)),
            ),
        ],
    )


def _opening(result: dict[str, Any]) -> Section:
    """The three costs, and the best fix."""
    best = "No fix was found."
    if ranked := list(enumerate(result["findings"], 1)):
        rank, finding = max(
            ranked, key=lambda one: one[1]["money_saved" if result["currency"] else "tokens_lost"]
        )
        details = "".join(f" {detail}." for detail in finding["details"])
        best = f"The best fix: {finding['summary']}. {words.advice(finding, result, rank)}{details}"
    if not result["currency"]:
        return Section(
            f"The hit rate is {result['engine_hit_rate']:.1%}", f"{best} Give --prices for the bill."
        )
    costs = {what.capitalize(): words.money(result[key], result) for key, what in words.costs(result).items()}
    return Section("The bill", f"{best} {words.outputs(result)}", rows=[costs])


def _curves(result: dict[str, Any]) -> Figure:
    figure = Figure((9, 4), layout="constrained")
    axes = figure.subplots()
    for size, rates in result["hit_rate_by_page_size"].items():
        axes.plot(result["cache_tokens"], rates, label="Token pages" if size == "1" else f"Blocks of {size}")
    axes.set(xscale="log", xlabel="Cache size, tokens", ylabel="Hit rate", ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if each := result["kv_bytes_per_token"]:
        above = axes.secondary_xaxis(
            "top", functions=(lambda n: n * (each / 1e9), lambda gb: gb * (1e9 / each))
        )
        above.set_xlabel("GB of 16-bit KV")
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def _tree(result: dict[str, Any]) -> Figure:
    figure, boxes, total = Figure((9, 4), layout="constrained"), result["tree"], result["requests"]
    axes = figure.subplots()
    axes.barh(
        [box["first_request"] for box in boxes],
        [box["end"] - box["begin"] for box in boxes],
        [box["requests"] for box in boxes],
        [box["begin"] for box in boxes],
        align="edge",
        color=[colormaps["Blues"](0.3 + 0.6 * box["requests"] / total) for box in boxes],
        edgecolor="white",
        linewidth=0.4,
    )
    marks = [(one["position"], one["tree_row"] or total / 2) for one in result["findings"]]
    for rank, mark in enumerate(marks, 1):
        axes.annotate(
            str(rank),
            mark,
            (18 * rank, 18 if mark[1] > total / 2 else -18),
            textcoords="offset points",
            color="white",
            bbox={"boxstyle": "circle", "color": "firebrick"},
            arrowprops={"arrowstyle": "->", "color": "firebrick"},
        )
    reach = max(
        [1.2 * result["prompt_tokens"] / total, *(box["end"] for box in boxes), *(x for x, _ in marks)]
    )
    axes.set(xlabel="Position in the prompt, tokens", ylabel="Requests", xlim=(0, reach), ylim=(total, 0))
    return figure
