"""Figures of one column of the results against another."""

from collections.abc import Iterable
from functools import partial
from itertools import cycle
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, PercentFormatter

from sglang_repro.analysis.figures.style import (
    COLOURS,
    MARKERS,
    PAPERS_MARK,
    colours,
    new_figure,
    plain,
    styled,
)
from sglang_repro.analysis.statistics.frame import column_named, tidy
from sglang_repro.analysis.statistics.labels import LABELS, OUR_NAMES, commit_of, system_name
from sglang_repro.analysis.statistics.ratio import Estimate
from sglang_repro.results.cells import Cell, figures_of, grouped, known
from sglang_repro.results.record import FAULT_COUNTS

# Figure 8a and b of the paper, at hit rates of 0 and 99%.
HIT_RATE_PANELS = {
    "batch_size": ("Batch size", (20, 48)),
    "output_tokens_per_s": ("Tokens a second", (340, 1150)),
    "duration_s": ("Total seconds", (424, 125)),
    "ttft_s.mean": ("First token, seconds", (24, 2)),
}
NO_SETTINGS = ("config.out", "config.resume", "config.repeats", *(f"config.system.{key}" for key in LABELS))


def against(cells: list[Cell], x: str, y: str, hue: str | None) -> Figure:
    """A panel for each workload, and a point for each cell: the mean of its rounds, with its interval."""
    frame = tidy(cells)
    x, y = column_named(frame, x), column_named(frame, y)
    by = [column_named(frame, hue)] if hue else []
    if not pd.api.types.is_numeric_dtype(frame[y]) or frame[y].isna().all():
        raise ValueError(f"y={y} holds no numbers")
    is_counted = [
        number in cell.rounds or y in FAULT_COUNTS
        for cell in cells
        for number in range(len(cell.result.get("repeats", ())))
    ]
    frame = frame[~frame["is_companion"] & frame[y].notna() & pd.Series(is_counted)].copy()
    settings = [name for name in frame if name.startswith("config.") and name not in NO_SETTINGS]
    named = list(dict.fromkeys(["workload", "system", *settings, *by]))
    text = frame[named].map(lambda value: f"{value:g}" if isinstance(value, float) else str(value))
    is_numeric = (
        pd.api.types.is_numeric_dtype(frame[x]) and frame[x].dtype != bool and bool(frame[x].notna().all())
    )
    frame["at"] = frame[x].astype(float) if is_numeric else frame[x].map(str)

    def telling_apart(candidates: list[str], given: list[str]) -> list[str]:
        """Cells that differ in anything else must not be pooled, so that gets a line or a panel too."""
        found: list[str] = []
        for name in candidates:
            keys = [text[one] for one in [*given, *found]] + [frame["at"]] * (x in named)
            if name not in (x, *given) and (text[name].groupby(keys or [0] * len(text)).nunique() > 1).any():
                found.append(name)
        return found

    of_workload = ["workload", *(name for name in settings if name.startswith("config.workload."))]
    panels = telling_apart(of_workload, by)
    by += telling_apart(named, [*by, *panels]) if x in named else []
    is_set = frame[named].notna()
    frame["panel"], frame["line"] = (_spelled(text, is_set, names) for names in (panels, by))
    figure = new_figure(0.7 + 1.5 * frame["panel"].nunique() + 0.06 * frame["line"].nunique())
    lines = list(frame["line"].unique())
    style = {name: {"color": colour} for name, colour in colours(lines).items()}
    for name, marker in zip(lines, cycle(MARKERS)):
        style[name] |= {"marker": marker, "label": plain(OUR_NAMES.get(name, name))}
    grid = figure.subplots(frame["panel"].nunique(), squeeze=False)[:, 0]
    for axes, (title, rows) in zip(grid, frame.groupby("panel", sort=False), strict=True):
        _panel(axes, rows, y, style, is_numeric)
        axes.set(title=plain(title), xlabel=plain(x.removeprefix("config.")), ylabel=plain(y))
    keys = {key.get_label(): key for axes in grid for key in axes.get_legend_handles_labels()[0]}
    if keys:
        columns = 3 - sum(max(map(len, keys)) > characters for characters in (14, 26))
        figure.legend(handles=list(keys.values()), loc="outside lower center", ncols=columns)
    return figure


def _spelled(text: pd.DataFrame, is_set: pd.DataFrame, names: list[str]) -> Any:
    """A label for each row: the first setting's value, then name=value for the others that it has."""
    prefixes = ["", *(f"{name.rpartition('.')[2]}=" for name in names[1:])]
    return [
        " ".join(
            prefix + value.rstrip("/").rpartition("/")[2]
            for prefix, value, has in zip(prefixes, row, marks, strict=False)
            if has or not prefix
        )
        for row, marks in zip(text[names].to_numpy(), is_set[names].to_numpy(), strict=True)
    ]


def _panel(axes: Axes, rows: pd.DataFrame, y: str, style: dict[str, Any], is_numeric: bool) -> None:
    places = list(rows["at"].unique())
    for number, (name, own) in enumerate(rows.groupby("line", sort=False)):
        points = {
            at: Estimate.of_mean(map(float, values)) for at, values in own.groupby("at", sort=is_numeric)[y]
        }
        dodge = 0.5 * ((number + 0.5) / rows["line"].nunique() - 0.5)
        xs = [at if is_numeric else places.index(at) + dodge for at in points]
        means = [point.value for point in points.values()]
        axes.plot(xs, means, linestyle="-" if is_numeric else "", fillstyle="none", **style[name])
        _draw_intervals(axes, xs, points.values(), style[name]["color"])
    if not is_numeric:
        axes.set_xticks(range(len(places)), list(map(plain, places)), rotation=30, ha="right")
        axes.set_xlim(-0.5, len(places) - 0.5)
    elif min(places) > 0 and max(places) >= 6 * min(places):
        axes.set_xscale("log")
        axes.set_xticks(places if len(places) <= 8 else axes.get_xticks())
        axes.xaxis.set_major_formatter("{x:,.10g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    if y == "hit_rate" and is_numeric and rows.get("offline_hit_rate", pd.Series()).notna().any():
        axes.plot(rows.groupby("at")["offline_hit_rate"].max(), "k--", label="knowing the future")
    if y.endswith("hit_rate"):
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.update_datalim([(0, 0)], updatex=False)  # So that the margin above is that of the whole axis.
    axes.autoscale_view()
    axes.set_ylim(bottom=min(0, rows[y].min()))


def _draw_intervals(axes: Axes, xs: Iterable[Any], estimates: Iterable[Estimate], colour: str) -> None:
    for x, (_, interval) in zip(xs, estimates, strict=True):
        if interval:
            axes.plot([x, x], interval, color=colour, linewidth=0.6)


def against_hit_rate(cells: list[Cell]) -> Figure:
    cells = sorted(cells, key=lambda cell: known(cell.metrics["hit_rate"]))
    rates, figure = [known(cell.metrics["hit_rate"]) for cell in cells], new_figure(3)
    is_the_papers = cells[0].config["scale"] == "paper"  # Its values are absolute, and only for its own size.
    for axes, (metric, (title, ends)) in zip(
        figure.subplots(2, 2).flat, HIT_RATE_PANELS.items(), strict=True
    ):
        estimates = [Estimate.of_mean(cell.by_round(metric).values()) for cell in cells]
        axes.plot(rates, [one.value for one in estimates], "o-", color=COLOURS["sglang"])
        _draw_intervals(axes, rates, estimates, "black")
        marks = axes.plot((0, 0.99), ends, label="the paper's", **PAPERS_MARK) if is_the_papers else []
        axes.set(xlabel="Hit rate", ylabel=title, ylim=(0, None))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    if marks:
        figure.legend(handles=marks, loc="outside lower center")
    return figure


@styled
def draw_history(cells: list[Cell], metric: str | None) -> Figure | None:
    """A metric across commits, for each measurement that more than one of them has.

    Unless a metric is asked for, most cells must be such. Unlike sweeps that share a cell are no history.
    """
    if metric and cells and not any(metric in figures_of(cell.result) for cell in cells):
        raise ValueError(
            f"the results have no metric {metric!r}; choose one such as hit_rate or latency_s.p95"
        )
    is_asked, metric = bool(metric), metric or "programs_per_s"
    oldest_first = sorted(cells, key=lambda cell: cell.result.get("created", ""))
    alike = grouped((cell for cell in oldest_first if cell.figure(metric) is not None), _measurement)
    lines = [
        (f"{own[0].workload} on {name}", own)
        for same in alike.values()
        for name, own in grouped(same, partial(system_name, group=same)).items()
        if len(set(map(commit_of, own))) > 1
    ]
    drawn = [cell for cell in oldest_first if any(cell in own for _, own in lines)]
    if not drawn or not (is_asked or 2 * len(drawn) > len(cells)):
        return None
    commits = list(dict.fromkeys(map(commit_of, drawn)))
    figure = new_figure(2.4 + 0.12 * len(lines))
    axes = figure.subplots()
    for name, own in lines:
        points = pd.Series(
            [cell.figure(metric) for cell in own], [commits.index(commit_of(one)) for one in own]
        )
        axes.plot(points.groupby(level=0).median(), "o-", label=plain(name))
    axes.set_xticks(range(len(commits)), list(map(plain, commits)), rotation=30, ha="right")
    axes.set(ylabel=plain(metric), xlabel="Commit, in the order measured", ylim=(0, None))
    figure.legend(loc="outside lower center")
    return figure


def _measurement(cell: Cell) -> str:
    """What must be equal along a line, besides the system. Each of an experiment's sweeps stands apart."""
    load = [cell.config[key] for key in ("model", "mode", "rate", "concurrency", "device")]
    machine = cell.result["environment"]["hardware"].get("cpu")
    programs = cell.workload, cell.result["workload"]["fingerprint"]
    return str([programs, load, machine, cell.config.get("time_cap")])
