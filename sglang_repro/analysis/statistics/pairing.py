"""Which cell each is held against, and by how much that one is faster."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sglang_repro.analysis.statistics.engines import era_of, is_papers_control
from sglang_repro.analysis.statistics.labels import variant_name
from sglang_repro.analysis.statistics.ratio import Ratio
from sglang_repro.results.cells import Cell, grouped, precision_of, tokens_of

MOST_UNEQUAL_WORK = 0.02
OWN_SETTINGS = ("system", "frontend", "out", "resume")
# The paper's scripts also drove their vLLM otherwise than their SGLang.
DRIVEN = (*OWN_SETTINGS, "concurrency", "batches", "workload.node_by_node")


def groups_of(cells: Sequence[Cell]) -> list[list[Cell]]:
    """Groups a sweep's cells that differ only in their system, or in how the paper drove its vLLM."""
    groups = grouped(cells, lambda cell: cell.settings_but(*OWN_SETTINGS))
    for key, group in list(groups.items()):
        if all(map(is_papers_control, group)):
            others = (one for one in groups.values() if one is not group)
            hosts = [one for one in others if one[0].settings_but(*DRIVEN) == group[0].settings_but(*DRIVEN)]
            if len(hosts) == 1 and not any(map(is_papers_control, hosts[0])):
                hosts[0] += groups.pop(key)
    return list(groups.values())


def in_groups(cells: list[Cell]) -> Iterator[tuple[Cell, list[Cell], list[Cell]]]:
    """Each cell but the companions, with its group, and with that group less its companions."""
    for group in groups_of(cells):
        shown = [cell for cell in group if not cell.result.get("is_companion")]
        yield from ((cell, group, shown) for cell in shown)


class SpeedUp(NamedTuple):
    cell: Cell
    name: str
    factor: float
    """How many times faster the reference is."""
    interval: tuple[float, float] | None
    reference: Cell


def speed_ups(cells: list[Cell], *, on_one_scale: bool = False) -> list[SpeedUp]:
    """One for each measured cell that has a reference other than itself."""
    found = []
    for cell, group, _ in in_groups(cells):
        reference = reference_of(cell, group, on_one_scale=on_one_scale)
        is_paired = cell.is_measured and reference is not cell
        if is_paired and reference and (ratio := speed_ratio(reference, cell)):
            found.append(SpeedUp(cell, variant_name(cell, reference), *ratio.estimate, reference))
    return found


def speed_ratio(reference: Cell, cell: Cell) -> Ratio | None:
    """There is none over a capacity of 0, or one that is not known."""
    sides = reference.speeds, cell.speeds
    return Ratio.of_rounds(*sides) if all(side and all(side.values()) for side in sides) else None


def is_reference(cell: Cell) -> bool:
    """Our real engine, unless it is there to stand in for the paper's baseline."""
    is_control = cell.system == "sglang_plain" or is_papers_control(cell)
    return cell.is_own_engine and not cell.is_simulated and not is_control


def reference_of(cell: Cell, group: list[Cell], *, on_one_scale: bool = False) -> Cell | None:
    """Our engine at the nearest precision, or else the first system, on the same programs.

    Our own cells, and bars side by side, all have one reference: that of the first peer, if there is one.
    But where the paper's rules and today's both ran, each has its own, and those two are paired.
    """
    same = on_the_same_programs(cell, group)
    like = cell
    if on_one_scale or is_reference(cell):
        like = next((one for one in same if not is_reference(one)), next(iter(same), cell))
    ours = sorted(filter(is_reference, same), key=lambda one: bits_of(one) != bits_of(like)) or same
    kin = next((one for one in ours if era_of(one) == era_of(cell)), cell)
    return kin if era_of(cell) and kin is not cell and not on_one_scale else next(iter(ours), None)


def on_the_same_programs(cell: Cell, group: list[Cell]) -> list[Cell]:
    fingerprint = cell.result["workload"].get("fingerprint")
    return [one for one in group if one.is_measured and one.result["workload"]["fingerprint"] == fingerprint]


def bits_of(cell: Cell) -> str:
    """4, 8, 16 or 32; empty if it is not known."""
    return "".join(filter(str.isdigit, (precision_of(cell.result) or "").partition(" ")[0]))


def unequal_work(cell: Cell, reference: Cell) -> Iterator[tuple[str, float]]:
    """Each kind of token that it has more or fewer of, and by what share. A looped load has no fixed work."""
    for kind in () if cell.is_looped else ("prompt", "output"):
        ours, theirs = tokens_of(reference.result)[kind], tokens_of(cell.result)[kind]
        if ours and theirs is not None and abs(ours - theirs) > MOST_UNEQUAL_WORK * ours:
            yield kind, theirs / ours - 1


def took_turns(cell: Cell, other: Cell) -> bool:
    return "sweep" in cell.result and cell.result["sweep"] == other.result.get("sweep")
