"""Whether each part of the system is needed (Figure 8c): what it costs to do without it."""

from collections import Counter
from itertools import product

from sglang_repro.analysis.paper.evidence import (
    NO,
    NO_CONTRAST,
    OPEN,
    PARTLY,
    SMALL,
    YES,
    Finding,
    Gain,
    find_gain,
    soundness,
    sources,
)
from sglang_repro.analysis.paper.reported_values import FIG8C, FIG8C_WORKLOADS
from sglang_repro.analysis.paper.rules import ablation, evicts
from sglang_repro.analysis.statistics.labels import provenance
from sglang_repro.results.cells import Cell, grouped

PARTS = {
    "cache=none": "the cache",
    "cache=table": "the tree",
    "schedule=fcfs": "scheduling over arrival order",
    "schedule=random": "scheduling over random order",
    "parallel=False": "parallel branches",
    "hint=False": "the hint at a fork",
}
COLUMNS = ("Without", "Source", "Is it needed?", "Its size", *FIG8C_WORKLOADS, "Set-up")
SUREST_FIRST = (YES, SMALL, OPEN, NO)


def every_part(cells: list[Cell]) -> Finding | None:
    """Each of the six ablations costs 1.1x on some workload; partly if some do and some do on none."""
    found = {PARTS[setting]: _needed(setting, costs) for setting, costs in _costs(cells).items()}
    if len(found) < 2:
        return None
    answers = {part: one.answers[0] for part, one in found.items()}
    needed, needless = ([part for part in found if answers[part] == word] for word in (YES, NO))
    unsure = [part for part in found if part not in (*needed, *needless)]
    if needed and needless:
        effect = f"{PARTLY}, but not for {' or '.join(needless)}"
        effect += f", and perhaps not for {' or '.join(unsure)}" * bool(unsure)
    else:
        part = max(unsure or found, key=lambda one: _doubt(answers[one]))
        effect = answers[part] + f", for {part}" * bool(unsure)
    sides = [one.answers[1].partition(" of ")[0].partition(":")[0] or OPEN for one in found.values()]
    size = ", ".join(f"{side} for {count}" for side, count in Counter(sides).items())
    ours = f"{len(needed)} of {len(found)} parts are worth 1.1x"
    ours += f", and {len(unsure)} may be" * bool(unsure)
    used = [cell for one in found.values() for cell in one.cells]
    caveats = ["an ablation is missing"] * (len(found) < len(PARTS))
    return Finding(ours, effect, f"beside the paper's largest cost of each part, {size}", used, caveats)


def ablation_rows(cells: list[Cell]) -> list[dict[str, str]]:
    """A row for each ablation and source, with the factor by which throughput falls on each workload."""
    rows, by_source = [], {source: _costs(own) for source, own in sources(cells, "llama-2-7b").items()}
    for setting, part in PARTS.items():
        ran = {source: found[setting] for source, found in by_source.items() if setting in found}
        theirs = [f"{cost:.2f}x" for cost in _papers_costs(setting).values()]
        rows += [[part, "The paper", "", "", *theirs, "Read from its Figure 8c"]] * bool(ran)
        for source, costs in ran.items():
            ours = [costs[name].estimate.spelled() if name in costs else "" for name in FIG8C_WORKLOADS]
            set_up = provenance([cell for gain in costs.values() for cell in gain])
            rows.append([part, str(source), *_needed(setting, costs).answers, *ours, set_up])
    return [dict(zip(COLUMNS, row, strict=True)) for row in rows]


def _costs(cells: list[Cell]) -> dict[str, dict[str, Gain]]:
    """By ablation and workload, from one sweep: that with the most ablations, and then the most cells."""
    sweeps = []
    for own in grouped(cells, lambda cell: cell.path.parent).values():
        found: dict[str, dict[str, Gain]] = {}
        for setting, name in product(PARTS, FIG8C_WORKLOADS):
            if gain := find_gain(own, name, ablation(setting)):
                found.setdefault(setting, {})[name] = gain
        if used := [gain.baseline for costs in found.values() for gain in costs.values()]:
            sweeps.append(((len(found), len(used), soundness(used)), found))
    return max(sweeps, key=lambda one: one[0])[1] if sweeps else {}


def _needed(setting: str, costs: dict[str, Gain]) -> Finding:
    """By the workload that shows it most surely, and beside the largest cost that the paper found."""
    workload, theirs = max(_papers_costs(setting).items(), key=lambda one: one[1])
    findings = [gain.finding(theirs) for gain in sorted(costs.values(), key=lambda one: -one.estimate.value)]
    found = min(findings, key=lambda one: _doubt(one.answers[0]))
    if found.answers[0] != NO:
        return found
    is_idle = setting.startswith("schedule") and not any(evicts(gain.baseline) for gain in costs.values())
    missing = [f"{workload} did not run, where the paper's cost is largest"] * (workload not in costs)
    return found._replace(caveats=[NO_CONTRAST] * is_idle + missing)


def _papers_costs(setting: str) -> dict[str, float]:
    return {name: 1 / speed for name, speed in zip(FIG8C_WORKLOADS, FIG8C[setting], strict=True)}


def _doubt(answer: str) -> int:
    return SUREST_FIRST.index(answer.partition(":")[0])
