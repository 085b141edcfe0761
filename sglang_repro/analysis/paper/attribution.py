"""A gain over a peer as a product of parts. Each part is the step from one rung of a ladder to the next:
the peer, our plain engine, and then our engine with one more idea at a time.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from sglang_repro.analysis.paper.evidence import Gain
from sglang_repro.analysis.paper.optimisations import FSM, OUR_ADDITION, PAPERS_IDEAS, ideas_of, is_plain
from sglang_repro.analysis.statistics.comparison import (
    bits_of,
    display_name,
    groups_of,
    on_the_same_programs,
    workload_name,
)
from sglang_repro.results.cells import Cell

ENGINE = "kernels and engine"
PARTS = (ENGINE, *PAPERS_IDEAS, OUR_ADDITION)
# Only over a peer that has none of the ideas either is the first step the engine's alone.
PLAIN_PEERS = ("vllm_paper",)


class Ladder(NamedTuple):
    rungs: list[Cell]

    @property
    def parts(self) -> dict[str, Gain]:
        """In the order in which they were added."""
        return {_added(lower, upper): Gain(upper, lower) for lower, upper in pairwise(self.rungs)}

    @property
    def whole(self) -> Gain:
        return Gain(self.rungs[-1], self.rungs[0])

    @property
    def between(self) -> list[Cell]:
        """Those that ran only for the attribution."""
        return [cell for cell in self.rungs[:-1] if ideas_of(cell)]


def ladders(cells: Sequence[Cell]) -> list[Ladder]:
    found = []
    for group in groups_of([cell for cell in cells if cell.is_measured and cell.judged_by == "throughput"]):
        if (plain := next(filter(is_plain, group), None)) is None:
            continue
        alike = [one for one in on_the_same_programs(plain, group) if bits_of(one) == bits_of(plain)]
        rungs = [plain]
        for cell in sorted(alike, key=lambda one: len(_ideas(one))):
            rungs += [cell] * (_ideas(cell) > _ideas(rungs[-1]))
        if len(rungs) > 3:
            found.append(Ladder([one for one in alike if one.system in PLAIN_PEERS][:1] + rungs))
    return found


def part_names(found: Sequence[Ladder]) -> list[str]:
    """In the order of the ladder that has the most."""
    longest_first = sorted(found, key=lambda ladder: -len(ladder.rungs))
    return list(dict.fromkeys(name for ladder in longest_first for name in ladder.parts))


def attribution_rows(cells: list[Cell]) -> list[dict[str, str]]:
    rows, names = [], part_names(found := ladders(cells))
    for ladder in found:
        parts = {name: gain.estimate.spelled() for name, gain in ladder.parts.items()}
        doubts = dict.fromkeys(doubt for gain in ladder.parts.values() for doubt in gain.doubts)
        rows.append(
            {
                "Workload": workload_name(ladder.rungs[0], cells),
                "Over": display_name(ladder.rungs[0]),
                **{f"{number}. {name}": parts.get(name, "") for number, name in enumerate(names, 1)},
                "Whole gain": ladder.whole.estimate.spelled(),
                "Notes": "; ".join(doubts),
            }
        )
    return rows


def _ideas(cell: Cell) -> frozenset[str]:
    return ideas_of(cell) or frozenset()


def _added(lower: Cell, upper: Cell) -> str:
    added = _ideas(upper) - _ideas(lower)
    if len(added) > 1 and not upper.result["counts"].get("jumped_tokens"):  # The FSM had nothing to do.
        added -= {FSM}
    return " + ".join(name for name in PARTS if name in added) or ENGINE
