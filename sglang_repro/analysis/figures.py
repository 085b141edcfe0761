"""A figure for each sweep. Our bars are solid, with 95% intervals; the paper's are hatched beside them."""

import os
import statistics
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from sglang_repro.analysis import paper
from sglang_repro.analysis.comparison import differences, of_workload, speed_ups, system_name
from sglang_repro.analysis.markdown import printable
from sglang_repro.results.cells import Cell, flattened, known, load_cells, precision_of, tokens_of

QUOTED: dict[str, Any] = {"facecolor": "none", "hatch": "////", "linewidth": 0.6}
ONE_ROUND = 0.55
TITLES = {
    "peers": "Against today's engines",
    "int8": "Against today's engines, at 8 bits",
    "libraries": "Against today's libraries, on an eighth of the programs",
    "agreement": "Against Transformers, on all programs",
    "fig5": "Figure 5: throughput",
    "fig6": "Figure 6: one program at a time",
    "fig7": "Figure 7: Mixtral-8x7B",
    "fig8ab": "Figure 8a and b: what the hit rate buys",
    "fig8c": "Figure 8c: ablations",
    "fig12": "Figure 12: Llama-2-70B",
    "fig13": "Figure 13: hit rates",
    "table2": "Table 2: images and video",
    "overhead": "The tree's upkeep, where little is shared",
    "fsm": "The compressed FSM",
    "router": "The router",
    "theorem": "The order of admission, in a small pool",
    "eviction": "Eviction policy against pool size",
    "shapes": "Plain shapes",
    "shapes_int8": "Plain shapes, at 8 bits",
    "shapes_larger": "Plain shapes, on a larger model",
    "drafting": "Drafting, where the answer copies from its prompt",
    "drafting_cost": "Drafting on the paper's workloads",
    "speculation": "API speculation",
}


def plot_results(folder: str | os.PathLike[str]) -> Figure:
    """The figure of one sweep's folder, as `report` draws it."""
    cells = [cell for cell in load_cells(Path(folder))[0] if cell.is_measured]
    if not cells:
        raise ValueError(f"{folder} has no measured result")
    return draw(cells[0].sweep, cells)


def draw(sweep: str, cells: list[Cell]) -> Figure:
    figure = Figure((11, 4.2), layout="constrained")
    DRAWERS.get(sweep, _speeds if speed_ups(cells) else _hit_rates)(figure, cells)
    figure.suptitle(f"{TITLES.get(sweep, _plain(sweep))}\n{_plain(set_up(cells))}", fontsize=10)
    return figure


def set_up(cells: Sequence[Cell]) -> str:
    def of(cell: Cell) -> str:
        system, hardware = cell.result["system"], cell.result["environment"]["hardware"]
        model = cell.result["model"]["path"].rstrip("/").rpartition("/")[2]
        if cell.is_simulated:
            several = f"{ranks} x " if (ranks := cell.config["system"].get("tp", 1)) > 1 else ""
            return f"SIMULATED: {model} on {several}{system['hardware']}, scale={cell.config['scale']}"
        machine = system.get("gpu") or f"{hardware['cores']} cores of {hardware['cpu']}"
        return f"Measured: {model} on {machine}, scale={cell.config['scale']}"

    ours = [cell for cell in cells if cell.system in ("sglang", "simulated")]
    return "; ".join(dict.fromkeys(map(of, ours or cells)))


def history(cells: list[Cell], metric: str) -> Figure | None:
    """A metric across commits, for each measurement that more than one of them has."""
    ordered = sorted(cells, key=lambda cell: cell.result.get("created", ""))
    commits = list(dict.fromkeys(str(cell.result["environment"]["commit"])[:7] for cell in ordered))
    lines: dict[tuple[str, str], dict[int, list[float]]] = {}
    for cell in ordered:
        if (value := cell.figure(metric)) is not None:
            key = f"{cell.workload} on {system_name(cell, cells)}", _measurement(cell)
            at = commits.index(str(cell.result["environment"]["commit"])[:7])
            lines.setdefault(key, {}).setdefault(at, []).append(value)
    if not (lines := {key: points for key, points in lines.items() if len(points) > 1}):
        return None
    figure = Figure((11, 4.2), layout="constrained")
    axes = figure.subplots()
    for (name, _), points in lines.items():
        axes.plot(list(points), list(map(statistics.median, points.values())), "o-", label=_plain(name))
    axes.set_xticks(range(len(commits)), list(map(_plain, commits)))
    axes.set(ylabel=_plain(metric), xlabel="Commit, in the order measured", ylim=(0, None))
    axes.legend(fontsize=8)
    return figure


def _measurement(cell: Cell) -> str:
    """What must be equal along a line, besides the system. Each of an experiment's sweeps stands apart."""
    load = [cell.config[key] for key in ("model", "mode", "rate", "concurrency", "device")]
    return str([cell.result["workload"]["fingerprint"], load, cell.sweep in TITLES and cell.sweep])


def _speeds(figure: Figure, cells: list[Cell]) -> None:
    axes, found = figure.subplots(), speed_ups(cells, on_one_scale=True)
    places = list(dict.fromkeys(_place(one.cell, cells) for one in found))
    names = list(dict.fromkeys(one.name for one in found))
    quoted = [
        paper.relative_speed(one.cell.sweep, one.cell.workload, one.cell.system, one.name) for one in found
    ]
    each = 2 if any(quoted) else 1
    width = 0.85 / (each * len(names))
    top = 1.15 * max([1, *(1 / one.factor for one in found), *filter(None, quoted)])
    pale = [not one.interval and not one.cell.is_simulated for one in found]
    for one, theirs, is_pale in zip(found, quoted, pale, strict=True):
        number, height = names.index(one.name), 1 / one.factor
        x = places.index(_place(one.cell, cells)) - 0.425 + (each * number + 0.5) * width
        span = one.interval and [[height - 1 / one.interval[1]], [1 / one.interval[0] - height]]
        shade = ONE_ROUND if is_pale else 1
        axes.bar(x, height, width, color=f"C{number}", alpha=shade, yerr=span, error_kw={"linewidth": 0.8})
        if one.interval and 1 / one.interval[0] > top:
            axes.plot(x, top, "k^", markersize=4, clip_on=False)
        if theirs:
            axes.bar(x + width, theirs, width, edgecolor=f"C{number}", **QUOTED)
    axes.axhline(1, color="black", linewidth=1)
    reference = _plain(found[0].reference.label) if found else "ours"
    precisions = {precision_of(one.reference.result) for one in found}
    if len(precisions) == 1 and (precision := precisions.pop()):
        reference += f" in {_plain(precision)}"
    axes.set(ylabel=f"Speed, with {reference} as 1", ylim=(0, top))
    axes.margins(x=0.02 if len(places) > 2 else 0.4)
    axes.set_xticks(range(len(places)), places, fontsize=8)
    keys = [Patch(color=f"C{number}", label=_plain(name)) for number, name in enumerate(names)]
    if any(pale):
        keys.append(Patch(color="grey", alpha=ONE_ROUND, label="pale: one round, no interval"))
    keys += [Patch(edgecolor="grey", label="the paper's, quoted", **QUOTED)] * any(quoted)
    columns = len(keys) if len(keys) <= 6 else 4
    figure.legend(handles=keys, loc="outside lower center", ncols=columns, fontsize=8, frameon=False)


def _hit_rates(figure: Figure, cells: list[Cell]) -> None:
    axes, is_the_papers = figure.subplots(), cells[0].sweep == "fig13"
    width = 0.2 if is_the_papers else 0.4
    for x, cell in enumerate(cells):
        ours = [cell.metrics["hit_rate"], cell.metrics["optimal_hit_rate"]]
        for number, rate in enumerate(ours):
            axes.bar(x + 0.4 * (number - 1), rate or 0, width, align="edge", color=f"C{number}")
            if is_the_papers and cell.workload in paper.BARS:
                theirs = paper.BARS[cell.workload].fig13[number] / 100
                axes.bar(x - 0.1 + 0.4 * number, theirs, 0.2, edgecolor=f"C{number}", **QUOTED)
    names = [
        "\n".join([_place(cell, cells), *_plain(system_name(cell, cells)).split()[1:]]) for cell in cells
    ]
    axes.set_xticks(range(len(cells)), names, fontsize=8)
    axes.set(ylabel="Hit rate", ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    keys = [Patch(color="C0", label="achieved"), Patch(color="C1", label="optimal")]
    keys += [Patch(edgecolor="grey", label="the paper's, quoted", **QUOTED)] * is_the_papers
    figure.legend(handles=keys, loc="outside lower center", ncols=3, fontsize=8, frameon=False)


def _against_hit_rate(figure: Figure, cells: list[Cell]) -> None:
    cells = sorted(cells, key=lambda cell: known(cell.metrics["hit_rate"]))
    panels = {
        "Batch size (paper: 20 to 48)": "batch_size",
        "Tokens/s (paper: 340 to 1,150)": "output_tokens_per_s",
        "Total seconds (paper: 424 to 125)": "duration_s",
        "First token, s (paper: 24 to 2)": "ttft_s.mean",
    }
    for axes, (title, name) in zip(figure.subplots(1, 4), panels.items(), strict=True):
        axes.plot([cell.metrics["hit_rate"] for cell in cells], [cell.figure(name) for cell in cells], "o-")
        rounds = [(one["hit_rate"], dict(flattened(one))[name]) for cell in cells for one in cell.rounds]
        axes.scatter(*zip(*rounds, strict=True), marker="_", color="black")
        axes.set(xlabel="Hit rate", ylabel=title, ylim=(0, None))
        axes.xaxis.set_major_formatter(PercentFormatter(1))


def _eviction(figure: Figure, cells: list[Cell]) -> None:
    axes = figure.subplots()
    lines: dict[str, dict[int, float | None]] = {}
    for cell in cells:
        size = cell.result["system"]["kv_tokens"]
        lines.setdefault(str(cell.config["system"]["eviction"]), {})[size] = cell.metrics["hit_rate"]
        if offline := cell.metrics.get("offline_hit_rate"):
            lines.setdefault("offline, knowing the future", {})[size] = offline
    for (name, points), marker in zip(lines.items(), cycle("so^x")):  # Hollow, since lines may coincide.
        style = marker + ("--" if "," in name else "-")
        sizes, rates = zip(*sorted(points.items()), strict=True)
        axes.plot(sizes, rates, style, fillstyle="none", markersize=9, label=_plain(name))
    axes.set(xlabel="KV pool, tokens", ylabel="Hit rate", ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend()


def _tokens(figure: Figure, cells: list[Cell]) -> None:
    names = [_plain(system_name(cell, cells)) for cell in cells]
    for axes, kind in zip(figure.subplots(1, 2), ("prompt", "output"), strict=True):
        axes.bar(names, [tokens_of(cell.result)[kind] or 0 for cell in cells])
        axes.set(ylabel=f"{kind.title()} tokens")


def _place(cell: Cell, cells: Sequence[Cell]) -> str:
    """The workload's name, with those of its settings that tell it from its namesakes."""
    settings = differences(cell, of_workload(cell, cells), lambda config: config["workload"])
    settings += [f"rate={cell.config['rate']:g}"] if cell.config["rate"] else []
    return _plain("\n".join([cell.workload.replace("_of_", " of_").replace("_", "\n"), *settings]))


def _plain(text: str) -> str:
    """Matplotlib would read what lies between dollar signs as a formula, and keep `_x` out of a legend."""
    return " " * text.startswith("_") + printable(text).replace("$", r"\$")


DRAWERS = {
    **dict.fromkeys(("fig13", "router", "theorem"), _hit_rates),
    "fig8ab": _against_hit_rate,
    "eviction": _eviction,
    "speculation": _tokens,
}
