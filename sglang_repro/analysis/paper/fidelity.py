"""How far the simulator is off: from the paper's bars, and from our own measured runs."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from sglang_repro.analysis.paper import reported_values as paper
from sglang_repro.analysis.paper.optimisations import is_optimised, is_plain, optimisations_of
from sglang_repro.analysis.paper.rules import at_the_papers_sizes
from sglang_repro.analysis.statistics.pairing import bits_of, speed_ups
from sglang_repro.results.cells import Cell, known

LEAST_POINTS = 3


class Point(NamedTuple):
    name: str
    simulated: float
    real: float

    @property
    def error(self) -> float:
        """As a factor, whichever way it is off."""
        return math.exp(abs(math.log(self.simulated / self.real))) if self.simulated else math.inf


def fidelity_rows(cells: list[Cell]) -> list[dict[str, str]]:
    cells = [cell for cell in cells if cell.is_measured]
    points: defaultdict[str, dict[str, Point]] = defaultdict(dict)
    for against, point in [*_against_the_paper(cells), *_against_our_runs(cells)]:
        points[against][point.name] = point
    return [_row(name, list(each.values())) for name, each in points.items() if len(each) >= LEAST_POINTS]


def _row(against: str, points: list[Point]) -> dict[str, str]:
    ranks = pd.DataFrame(points)[["simulated", "real"]].corr("spearman")
    worst = max(points, key=lambda point: point.error)
    return {
        "Simulated, against": against,
        "Values": str(len(points)),
        "Rank correlation": f"{ranks['simulated']['real']:.2f}",
        "Mean error": f"{statistics.geometric_mean(point.error for point in points):.2f}x",
        "Worst": f"{worst.name}: {worst.simulated:.3g} for {worst.real:.3g}",
    }


def _against_the_paper(cells: list[Cell]) -> Iterator[tuple[str, Point]]:
    """Gains, and hit rates."""
    theirs = [
        cell
        for cell in cells
        if cell.is_simulated and cell.config["scale"] == "paper" and cell.result["system"]["device"] == "cuda"
    ]
    for one in speed_ups(theirs):
        if quoted := paper.quoted(one):
            name = one.cell.workload + f" {one.name}" * (not is_plain(one.cell))
            yield f"The paper's {quoted.figure}", Point(name, one.factor, 1 / quoted.speed)
    for cell in at_the_papers_sizes(
        [one for one in theirs if "llama-2-7b" in one.config["model"]["path"].lower()]
    ):
        rates = known(cell.metrics["hit_rate"]), paper.BARS[cell.workload].fig13[0] / 100
        yield "The paper's Figure 13", Point(cell.workload, *rates)


def _against_our_runs(cells: list[Cell]) -> Iterator[tuple[str, Point]]:
    def run(cell: Cell) -> tuple[object, ...]:
        result, config = cell.result, cell.config
        load = (
            result["workload"]["fingerprint"],
            config["mode"],
            config["concurrency"],
            config["model"]["path"],
        )
        machine = result["environment"]["hardware"]["cpu"], result["system"].get("kv_tokens")
        return *load, *machine, bits_of(cell), optimisations_of(cell)

    real = {run(cell): cell for cell in cells if optimisations_of(cell) is not None and not cell.is_simulated}
    here = [cell for cell in cells if cell.simulated_hardware == "this_machine"]
    twins = {cell.path: real[run(cell)] for cell in here if run(cell) in real}
    for cell in here:
        if cell.path in twins:
            seconds = (one.metrics["duration_s"] for one in (cell, twins[cell.path]))
            name = cell.workload + " plain" * (not is_optimised(cell))
            yield "Our measured seconds", Point(name, *seconds)
    for one in speed_ups(here):
        if one.cell.path in twins and one.reference.path in twins:
            slow, fast = (twins[cell.path].metrics["duration_s"] for cell in (one.cell, one.reference))
            yield "Our measured gains", Point(one.cell.workload, one.factor, slow / fast)
