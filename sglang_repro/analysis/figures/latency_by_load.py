"""Latency against load: a line for each system, from the steps of a search or a sweep of rates."""

from statistics import median
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from sglang_repro.analysis.figures.style import MARKERS, colours, new_figure, plain, styled
from sglang_repro.analysis.statistics.capacity import Series, all_series
from sglang_repro.results.cells import Cell, grouped
from sglang_repro.results.record import deciding

NAMES = {"ttft_s": "First token", "tpot_s": "Each later token", "latency_s": "Program"}


@styled
def load_figure(cells: list[Cell]) -> Figure | None:
    """A panel for each latency that a target limits. None unless some system was tried at two rates."""
    everyone = [one for one in all_series(cells) if len({s["rate"] for r in one.rounds for s in r} - {0}) > 1]
    panels = list(dict.fromkeys(name for one in everyone for name in _limits(one) if _points(one, name)))
    if not panels:
        return None
    has_workloads = len({series.workload for series in everyone}) > 1
    names = [f"{one.system}, {one.workload}" if has_workloads else one.system for one in everyone]
    colour = colours(names)
    figure = new_figure(0.8 + 1.5 * len(panels))
    for axes, metric in zip(
        figure.subplots(len(panels), sharex=True, squeeze=False).flat, panels, strict=True
    ):
        for number, (name, series) in enumerate(zip(names, everyone, strict=True)):
            style: Any = {"color": colour[name], "marker": MARKERS[number % len(MARKERS)]}
            label = plain(name) + " (simulated)" * (series.cells[0].is_simulated and "simulated" not in name)
            rates, seconds, is_kept = np.reshape(_points(series, metric), (-1, 3)).T
            axes.plot(rates, seconds, markerfacecolor="white", label=label, **style)
            axes.plot(rates[is_kept == 1], seconds[is_kept == 1], linestyle="", **style)
            if limit := _limits(series).get(metric):
                axes.axhline(limit, color="grey", linestyle=":")
        quantity, _, statistic = metric.partition(".")
        axes.set(xscale="log", yscale="log", ylabel=f"{NAMES[quantity]}, {statistic} (s)")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter(StrMethodFormatter("{x:g}"))
            axis.set_minor_formatter(NullFormatter())
    axes.set_xlabel("Programs offered a second (hollow: not kept; dotted: the limit)")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center")
    return figure


def _limits(series: Series) -> dict[str, float]:
    target = series.target
    limits = {f"{name}_s.p95": target.get(name) for name in ("ttft", "tpot")}
    limits[target["metric"]] = target["seconds"]
    return {metric: limit for metric, limit in limits.items() if limit}


def _points(series: Series, metric: str) -> list[tuple[float, float, bool]]:
    """Each rate, its median latency over the rounds that tried it, and whether all of them kept it."""
    quantity, _, statistic = metric.partition(".")
    tried: list[Any] = [step for steps in series.rounds for step in steps if step["rate"]]
    return [
        (rate, median(seconds), all(step["verdict"] == "ok" for step in deciding(steps) or steps))
        for rate, steps in sorted(grouped(tried, lambda step: step["rate"]).items())
        if (seconds := [one for step in steps if (one := step[quantity][statistic])])
    ]
