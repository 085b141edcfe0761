"""A gain over a peer as a product of parts. Each part is the step from one rung of a ladder to the next:
the peer, our plain engine, and then our engine with one more optimisation at a time.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from sglang_repro.analysis.paper.evidence import Gain
from sglang_repro.analysis.paper.optimisations import (
    FSM,
    IN_THE_PAPER,
    TREE_ATTENTION,
    is_plain,
    optimisations_of,
)
from sglang_repro.analysis.statistics.engines import rules_of
from sglang_repro.analysis.statistics.labels import display_name, workload_name
from sglang_repro.analysis.statistics.pairing import bits_of, groups_of, on_the_same_programs
from sglang_repro.results.cells import Cell

ENGINE = "kernels and engine"
PARTS = (ENGINE, *IN_THE_PAPER, TREE_ATTENTION)
# Only over a peer that has none of the optimisations either is the first step the engine's alone.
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
        """The rungs between the plain engine and the whole one, which ran only for the attribution."""
        return [cell for cell in self.rungs[:-1] if optimisations_of(cell)]


def ladders(cells: Sequence[Cell]) -> list[Ladder]:
    found = []
    for group in groups_of([cell for cell in cells if cell.is_measured and cell.judged_by == "throughput"]):
        if (plain := next(filter(is_plain, group), None)) is None:
            continue
        alike = [one for one in on_the_same_programs(plain, group) if bits_of(one) == bits_of(plain)]
        alike, rungs = [one for one in alike if rules_of(one) == rules_of(plain)], [plain]
        for cell in sorted(alike, key=lambda one: len(_switched_on(one))):
            rungs += [cell] * (_switched_on(cell) > _switched_on(rungs[-1]))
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
        caveats = dict.fromkeys(caveat for gain in ladder.parts.values() for caveat in gain.caveats)
        rows.append(
            {
                "Workload": workload_name(ladder.rungs[0], cells),
                "Over": display_name(ladder.rungs[0]),
                **{f"{number}. {name}": parts.get(name, "") for number, name in enumerate(names, 1)},
                "Whole gain": ladder.whole.estimate.spelled(),
                "Notes": "; ".join(caveats),
            }
        )
    return rows


def _switched_on(cell: Cell) -> frozenset[str]:
    return optimisations_of(cell) or frozenset()


def _added(lower: Cell, upper: Cell) -> str:
    added = _switched_on(upper) - _switched_on(lower)
    if len(added) > 1 and not upper.result["counts"].get("jumped_tokens"):  # The FSM had nothing to do.
        added -= {FSM}
    return " + ".join(name for name in PARTS if name in added) or ENGINE
