"""Chooses a sweep's figures by what it measured."""

import os
import textwrap
from collections.abc import Sequence

from matplotlib.figure import Figure

from sglang_repro.analysis.figures import bars, curves
from sglang_repro.analysis.figures.style import plain, styled
from sglang_repro.analysis.paper.attribution import ladders
from sglang_repro.analysis.statistics.engines import PAPERS_RULES, era_of
from sglang_repro.analysis.statistics.frame import cells_under
from sglang_repro.analysis.statistics.labels import set_up
from sglang_repro.analysis.statistics.pairing import groups_of, speed_ups
from sglang_repro.analysis.statistics.seeds import SEEDS, over_seeds, seed_note
from sglang_repro.results.cells import Cell

# What these change is the hit rate, and time follows from that.
HIT_RATE_SETTINGS = {"schedule", "eviction", "router", "replicas"}


def plot_results(
    folder: str | os.PathLike[str], x: str | None = None, y: str | None = None, hue: str | None = None
) -> Figure:
    """The figure of one sweep's folder, as `report` draws it; or `y` against `x`, with a line for each `hue`.

    Those are columns of `load_results`, and `config.` may be left off.
    """
    cells = [cell for cell in cells_under(folder) if cell.is_measured]
    if not cells:
        raise ValueError(f"{folder} has no measured result")
    return draw(cells, x, y, hue)


@styled
def draw(cells: list[Cell], x: str | None = None, y: str | None = None, hue: str | None = None) -> Figure:
    if x is None and (y or hue):
        raise ValueError("y and hue need an x to be plotted against, such as system.kv_tokens")
    if not {str(name).removeprefix("config.") for name in (x, hue)} & set(SEEDS):
        cells = over_seeds(cells)
    y = y or ("latency_s.mean" if all(cell.is_paced for cell in cells) else "programs_per_s")
    return _captioned(curves.against(cells, x, y, hue) if x else _by_what_varies(cells), cells)


@styled
def draw_attribution(cells: list[Cell]) -> Figure | None:
    return _captioned(bars.attribution(found, cells), cells) if (found := ladders(cells)) else None


def _by_what_varies(cells: list[Cell]) -> Figure:
    are_ours = all(cell.is_own_engine or cell.system == "own_api" for cell in cells)
    varied = _varied(cells) if are_ours else {"system"}
    if varied == {"cache_depth"} and len(groups_of(cells)) == 1:
        return curves.against_hit_rate(cells)
    if "kv_tokens" in varied:
        policy = "checkpoints" if "checkpoints" in varied else "eviction"
        return curves.against(cells, "system.kv_tokens", "hit_rate", f"system.{policy}")
    if varied == {"speculate"}:
        return bars.metrics(cells, {"prompt_tokens": "prompt", "output_tokens": "output"}, "Tokens")
    if are_ours and all(cell.is_paced for cell in cells) and varied != {"eviction"}:
        if all(cell.by_round("goodput") for cell in cells):
            return bars.metrics(cells, {"goodput": ""}, "Goodput, calls a second")
        return bars.metrics(cells, {"ttft_s.mean": "mean", "ttft_s.p99": "p99"}, "Seconds to the first token")
    if not varied and all(cell.seeds > 1 and cell.judged_by == "throughput" for cell in cells):
        return bars.metrics(cells, {"programs_per_s": ""}, "Programs a second")
    has_speeds = speed_ups(cells, on_one_scale=True) and not HIT_RATE_SETTINGS >= varied > set()
    return bars.speeds(cells) if has_speeds else bars.hit_rates(cells)


def _varied(cells: Sequence[Cell]) -> set[str]:
    """The settings in which cells of the same load differ."""
    varied = set()
    for group in groups_of(cells):
        first, *others = (cell.config["system"] | cell.config["frontend"] for cell in group)
        varied |= {key for other in others for key, value in other.items() if first.get(key) != value}
    return varied - {"label", "program_share"}


def _rules(cells: Sequence[Cell]) -> list[str]:
    """The rules of scheduling, for a caption. Today's are named only beside the paper's."""
    eras = dict.fromkeys(filter(None, (era_of(cell) for cell in cells if cell.is_own_engine)))
    return [f"under {' and '.join(eras)}"] * (PAPERS_RULES in eras)


def _captioned(figure: Figure, cells: Sequence[Cell]) -> Figure:
    caption = "; ".join(dict.fromkeys([set_up(cells), *_rules(cells), *filter(None, map(seed_note, cells))]))
    figure.suptitle(plain(textwrap.fill(caption, 64)), fontsize=6.5)
    return figure
