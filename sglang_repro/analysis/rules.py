"""The rules by which result files decide the paper's claims. Each gives None if its cells are missing.

A rule's docstring is its wording in the report.
"""

import statistics
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import pandas as pd

from sglang_repro.analysis.comparison import speed_ups
from sglang_repro.results.cells import Cell, known

# A gain holds at this share of the paper's, and holds partly from the least that noise would not give.
NEAR, LEAST_GAIN = 0.8, 1.1


class Finding(NamedTuple):
    ours: str
    outcome: Literal["yes", "partly", "no"]
    rests_on: Sequence[Cell] = ()
    """Where that is not the whole sweep."""


Rule = Callable[[list[Cell]], Finding | None]


def gain(theirs: float, systems: Sequence[str] = (), *, workload: str = "", variant: str = "") -> Rule:
    """The largest gain, over the workloads but HellaSwag, on the best of the baselines."""

    def rule(cells: list[Cell]) -> Finding | None:
        """Holds at 80% of the paper's gain, and partly from 1.1x."""
        gains = _gains(cells, systems, variant)
        gains = {
            name: one
            for name, one in gains.items()
            if name == workload or (not workload and name != "hellaswag")
        }
        if not gains:
            return None
        best = max(gains, key=gains.__getitem__)
        among = f" on {best}, the best of {len(gains)} workloads" * (not workload)
        outcome = _grade(gains[best] >= NEAR * theirs, gains[best] >= LEAST_GAIN)
        return Finding(f"{gains[best]:.2f}x{among}", outcome, _compared(cells, systems, list(gains)))

    return rule


def chat(systems: Sequence[str]) -> Rule:
    def rule(cells: list[Cell]) -> Finding | None:
        """Holds if both are within 20% of the paper's or further apart; partly if short gains 1.1x more
        than long."""
        chats = ("multi_turn_short", "multi_turn_long")
        short, long = map(_gains(cells, systems).get, chats)
        if short is None or long is None:
            return None
        is_near = short >= NEAR * 1.85 and long * NEAR <= 1.01
        outcome = _grade(is_near, short >= LEAST_GAIN * long)
        return Finding(f"{short:.2f}x and {long:.2f}x", outcome, _compared(cells, systems, chats))

    return rule


def hit_rates(cells: list[Cell]) -> Finding | None:
    """All in that range; partly if most are."""
    rates = [known(cell.metrics["hit_rate"]) for cell in cells]
    within = [0.495 <= rate < 0.995 for rate in rates]
    ours = (
        f"{min(rates):.0%} to {max(rates):.0%}; {sum(within)} of {len(rates)} workloads in the paper's range"
    )
    return Finding(ours, _grade(all(within), 2 * sum(within) > len(within)))


def share_of_optimum(cells: list[Cell]) -> Finding | None:
    """A mean of 95%; partly from 80%."""
    share = statistics.fmean(reached / optimal for reached, optimal in map(_reached_and_optimal, cells))
    return Finding(f"{share:.1%} over {len(cells)} workloads", _grade(share >= 0.95, share >= NEAR))


def theorem(cells: list[Cell]) -> Finding | None:
    """Equal, in a pool that evicts; partly within 1%."""
    pressed = [cell for cell in cells if cell.result["counts"]["evicted_tokens"]]
    if (cell := _with(pressed, schedule="lpm")) is None:
        return None
    reached, optimal = _reached_and_optimal(cell)
    return Finding(
        f"{reached:.2%} of an optimal {optimal:.2%}", _grade(reached >= optimal, reached >= 0.99 * optimal)
    )


def larger_model(cells: list[Cell]) -> Finding | None:
    """It needs GPUs, since simulated timings decide nothing. It would hold at 1.1x on every workload."""
    gains = _gains([cell for cell in cells if not cell.is_simulated], ()).values()
    if not gains:
        return None
    return Finding(
        f"{min(gains):.2f}x to {max(gains):.2f}x", _grade(min(gains) >= LEAST_GAIN, max(gains) >= LEAST_GAIN)
    )


def more_hits(cells: list[Cell]) -> Finding | None:
    """All three rank correlations reach 0.8; partly if one does."""
    if len(cells) < 4:
        return None
    names = ("hit_rate", "batch_size", "output_tokens_per_s", "ttft_s.mean")
    table = pd.DataFrame({name: known(cell.figure(name)) for name in names} for cell in cells)
    table["ttft_s.mean"] *= -1  # Sooner is better.
    ranks = list(table.corr("spearman")["hit_rate"].fillna(0))[1:]
    ours = "Rank correlations of {:.2f}, {:.2f} and {:.2f}".format(*ranks)
    return Finding(ours, _grade(min(ranks) >= NEAR, max(ranks) >= NEAR))


def every_part(cells: list[Cell]) -> Finding | None:
    """Each of the six ablations costs 1.1x somewhere; partly if some do."""
    losses: dict[str, float] = {}
    for one in speed_ups(cells):
        losses[one.name] = max(one.factor, losses.get(one.name, 0))
    if not losses:
        return None
    needed = [loss >= LEAST_GAIN for loss in losses.values()]
    ours = "Largest loss: " + ", ".join(f"{name} {loss:.2f}x" for name, loss in losses.items())
    return Finding(ours, _grade(all(needed) and len(needed) >= 6, any(needed)))


def upkeep(cells: list[Cell]) -> Finding | None:
    """Under 0.3%; partly under 1%."""
    if (cell := _with(cells, cache="radix")) is None or (share := cell.metrics.get("tree_share")) is None:
        return None
    return Finding(f"{share:.3%}", _grade(share < 0.003, share < 0.01))


def speculation(cells: list[Cell]) -> Finding | None:
    """Holds at 80% of the paper's gain, and partly from 1.1x."""
    billed = {cell.config["frontend"]["speculate"]: cell.result["counts"]["prompt_tokens"] for cell in cells}
    if not (plain := billed.get(False)) or not (speculating := billed.get(True)):
        return None
    saving = plain / speculating
    return Finding(f"{saving:.2f}x fewer input tokens", _grade(saving >= NEAR * 3, saving >= LEAST_GAIN))


def router(cells: list[Cell]) -> Finding | None:
    """Partly, at 95% of one engine's hit rate. Scaling needs a device for each replica."""
    cells = [cell for cell in cells if cell.workload == "mmlu"]
    alone = _with(cells, replicas=1)
    routed = _with([cell for cell in cells if cell is not alone], router="prefix")
    if alone is None or routed is None:
        return None
    kept = known(routed.metrics["hit_rate"]) / known(alone.metrics["hit_rate"])
    return Finding(f"{kept:.1%} of one engine's hit rate; scaling is not tested", _grade(False, kept >= 0.95))


def _reached_and_optimal(cell: Cell) -> tuple[float, float]:
    return known(cell.metrics["hit_rate"]), known(cell.metrics["optimal_hit_rate"])


def _gains(cells: list[Cell], systems: Sequence[str], variant: str = "") -> dict[str, float]:
    """By workload, on the fastest of those systems. Only where the first of them, the strongest, has run."""
    found = [
        one
        for one in speed_ups(cells)
        if variant in one.name and one.cell.system in (systems or [one.cell.system])
    ]
    covered = {one.cell.workload for one in found if not systems or one.cell.system == systems[0]}
    return {name: min(one.factor for one in found if one.cell.workload == name) for name in sorted(covered)}


def _compared(cells: list[Cell], systems: Sequence[str], workloads: Sequence[str]) -> list[Cell]:
    return [
        cell
        for cell in cells
        if cell.workload in workloads and (not systems or cell.system in ("sglang", *systems))
    ]


def _with(cells: list[Cell], **settings: object) -> Cell | None:
    return next((cell for cell in cells if settings.items() <= cell.config["system"].items()), None)


def _grade(holds: bool, partly: bool) -> Literal["yes", "partly", "no"]:
    return "yes" if holds else "partly" if partly else "no"
