"""Figures with a group of bars for each workload. Intervals are 95%, and the paper's values are marks."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from itertools import product
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter

from sglang_repro.analysis.figures.style import (
    COLOURS,
    OTHER_COLOURS,
    PAPERS_MARK,
    colours,
    new_figure,
    plain,
)
from sglang_repro.analysis.paper import reported_values as paper
from sglang_repro.analysis.paper.attribution import ENGINE, Ladder, ladders, part_names
from sglang_repro.analysis.paper.optimisations import is_plain
from sglang_repro.analysis.paper.rules import at_the_papers_sizes
from sglang_repro.analysis.statistics.engines import PAPERS_CONTROL, is_papers_control
from sglang_repro.analysis.statistics.labels import display_name, system_name, workload_name
from sglang_repro.analysis.statistics.pairing import SpeedUp, speed_ups
from sglang_repro.analysis.statistics.ratio import LEAST_ROUNDS, Estimate
from sglang_repro.results.cells import Cell, precision_of

BAR_INCHES, FRAME_INCHES, PALE = 0.085, 1.15, 0.5
GREY, LEGEND_CHARACTERS = "#BBBBBB", 60


class Bar(NamedTuple):
    group: str
    name: str
    estimate: Estimate
    colour_by: str
    quoted: float | None = None
    is_pale: bool = False


def speeds(cells: list[Cell]) -> Figure:
    """Throughput, or for programs run one at a time, latency."""
    between = {cell.path for ladder in ladders(cells) for cell in ladder.between}
    found = [one for one in speed_ups(cells, on_one_scale=True) if one.cell.path not in between]
    is_latency = all(one.cell.config["mode"] == "latency" for one in found)
    figure, axes = _draw([_speed_bar(one, cells, 1 if is_latency else -1) for one in found], is_latency)
    axes.axvline(1, color=COLOURS["sglang"], linewidth=1)
    precisions = {precision_of(one.reference.result) for one in found} - {None}
    reference = display_name(found[0].reference) + (f" in {precisions.pop()}" if len(precisions) == 1 else "")
    measures = {"throughput": "Speed", "capacity": "Capacity", "mean latency": "Speed by mean latency"}
    measure = " or ".join(dict.fromkeys(measures[one.cell.judged_by] for one in found))
    axes.set_xlabel(plain(f"{'Latency' if is_latency else measure}, with\n{reference} as 1"))
    return figure


def hit_rates(cells: list[Cell]) -> Figure:
    bars, are_the_papers = [], {cell.path for cell in at_the_papers_sizes(cells)}
    names = {cell.path: system_name(cell, cells) for cell in cells}
    has_one_system = len(set(names.values())) == 1
    for cell in cells:
        quoted = paper.BARS[cell.workload].fig13 if cell.path in are_the_papers else (None, None)
        name, group = "achieved" if has_one_system else names[cell.path], workload_name(cell, cells)
        rate = Estimate.of_mean(cell.by_round("hit_rate").values() if cell.metrics["hit_rate"] else [0])
        optimal = Estimate(cell.metrics["optimal_hit_rate"] or 0)
        bars.append(
            Bar(group, name, rate, cell.label if has_one_system else name, quoted[0] and quoted[0] / 100)
        )
        bars.append(Bar(group, "optimal", optimal, GREY, quoted[1] and quoted[1] / 100))
    unique = {(bar.group, bar.name): bar for bar in bars}
    figure, axes = _draw(sorted(unique.values(), key=lambda bar: bar.name == "optimal"))
    axes.set(xlabel="Hit rate", xlim=(0, 1))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    return figure


def metrics(cells: list[Cell], titles: Mapping[str, str], label: str) -> Figure:
    """A group of bars for each workload and each of these metrics, which have one unit."""
    bars = []
    for cell, (metric, title) in product(cells, titles.items()):
        name, group = system_name(cell, cells), f"{workload_name(cell, cells)} {title}".strip()
        bars.append(Bar(group, name, Estimate.of_mean(cell.by_round(metric).values() or [0]), name))
    figure, axes = _draw(bars)
    longest = max(bar.estimate.ends[1] for bar in bars)
    axes.set(xlabel=label, xlim=(0, 1.05 * longest or 1))
    return figure


def attribution(found: Sequence[Ladder], cells: list[Cell]) -> Figure:
    """On a logarithmic axis, so that the parts' lengths add up to the whole gain."""
    names, figure = part_names(found), new_figure(FRAME_INCHES + 0.25 + 2.4 * BAR_INCHES * len(found))
    axes = figure.subplots()
    colour = dict(zip([name for name in names if name != ENGINE], OTHER_COLOURS, strict=False))
    colour[ENGINE] = GREY
    for row, ladder in enumerate(found):
        reached = 1.0
        for name, gain in ladder.parts.items():
            factor = gain.estimate.value  # A loss goes back over what came before, as a thinner bar.
            height, layer = (0.7, 1) if factor >= 1 else (0.3, 2)
            axes.barh(row, reached * (factor - 1), height, reached, color=colour[name], zorder=layer)
            reached *= factor
        if interval := ladder.whole.estimate.interval:
            axes.plot(interval, [row, row], "k")
        axes.plot(reached, row, "k|", markersize=6, zorder=3)
    _label_rows(axes, [workload_name(ladder.rungs[0], cells) for ladder in found])
    _logarithmic(axes)
    axes.set_xlabel(plain(f"Gain over\n{display_name(found[0].rungs[0])}"))
    keys = [Patch(color=colour[name], label=f"{number}. {name}") for number, name in enumerate(names, 1)]
    whole = Line2D([], [], color="black", marker="|", label="whole gain")
    figure.legend(handles=[*keys, whole], loc="outside lower center", ncols=2)
    return figure


def _speed_bar(one: SpeedUp, cells: list[Cell], power: int) -> Bar:
    low, high = sorted(end**power for end in one.interval or [1, 1])
    estimate = Estimate(one.factor**power, one.interval and (low, high))
    is_variant = one.cell.label == one.reference.label
    colour_by = one.name if is_variant else one.cell.system
    if is_plain(one.cell):
        colour_by = PAPERS_CONTROL if is_papers_control(one.cell) else "sglang_plain"
    quoted = paper.quoted(one)
    is_pale = len(one.cell.rounds) < LEAST_ROUNDS and not one.cell.is_simulated
    theirs = quoted.speed**-power if quoted else None
    return Bar(workload_name(one.cell, cells), one.name, estimate, colour_by, theirs, is_pale)


def _draw(bars: list[Bar], is_logarithmic: bool = False) -> tuple[Figure, Axes]:
    groups = list(dict.fromkeys(bar.group for bar in bars))
    colour_by = {bar.name: bar.colour_by for bar in bars}
    shared = [key for key in colour_by.values() if list(colour_by.values()).count(key) > 1]
    colour_by = {name: name if key in shared else key for name, key in colour_by.items()}
    colour = colours(key for key in colour_by.values() if key != GREY) | {GREY: GREY}
    names, thickness = list(colour_by), 0.8 / len(colour_by)
    labels = {name: textwrap.fill(name, LEGEND_CHARACTERS) for name in names}
    legend_inches = 0.12 * (len(names) / 2 + 1.5 * sum(label.count("\n") for label in labels.values()))
    figure = new_figure(FRAME_INCHES + legend_inches + BAR_INCHES * len(groups) * (len(names) + 1))
    axes, origin = figure.subplots(), float(is_logarithmic)
    for bar in bars:
        y = groups.index(bar.group) - 0.4 + (names.index(bar.name) + 0.5) * thickness
        shade = {"color": colour[colour_by[bar.name]], "alpha": PALE if bar.is_pale else 1}
        axes.barh(y, bar.estimate.value - origin, thickness, origin, **shade)  # type: ignore[arg-type]
        if bar.estimate.interval:
            axes.plot(bar.estimate.interval, [y, y], "k", linewidth=0.6, scalex=False)
        if bar.quoted:
            axes.plot(bar.quoted, y, **PAPERS_MARK, markeredgewidth=0.6, zorder=3)
    _label_rows(axes, groups)
    longest = max([1, *(bar.estimate.value for bar in bars), *(bar.quoted or 0 for bar in bars)])
    if is_logarithmic:
        _logarithmic(axes)
    else:
        axes.set_xlim(0, 1.1 * longest)
    keys: list[Patch | Line2D] = [
        Patch(color=colour[key], label=_lines(labels[name])) for name, key in colour_by.items()
    ]
    keys += [Patch(color="grey", alpha=PALE, label="pale: under 3 rounds")] * any(bar.is_pale for bar in bars)
    keys += [Line2D([], [], label="the paper's", **PAPERS_MARK)] * any(bar.quoted for bar in bars)
    figure.legend(handles=keys, loc="outside lower center", ncols=1 if max(map(len, names)) > 32 else 2)
    return figure, axes


def _lines(text: str) -> str:
    return "\n".join(map(plain, text.split("\n")))


def _label_rows(axes: Axes, names: list[str]) -> None:
    axes.set_yticks(range(len(names)), [plain(name.replace(" ", "\n")) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)


def _logarithmic(axes: Axes) -> None:
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if math.log10(high / low) > 0.7 else range(1, 10)))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter(NullFormatter())
