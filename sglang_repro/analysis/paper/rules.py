"""The rules by which result files decide the paper's claims. Each gives None if its cells are missing.

A rule's docstring is its wording in the report. Each finds its cells by what they measured.
"""

import statistics
from collections.abc import Callable, Sequence

import pandas as pd

from sglang_repro.analysis.paper.evidence import Finding, Outcome, find_gain, grade, judged, soundness
from sglang_repro.analysis.paper.optimisations import ALL_ON, is_optimised, is_plain
from sglang_repro.analysis.paper.reported_values import BARS, FIG8C, FIG8C_WORKLOADS
from sglang_repro.analysis.statistics.pairing import groups_of
from sglang_repro.analysis.statistics.ratio import Estimate, Ratio
from sglang_repro.results.cells import Cell, flattened, known

# A gain holds at this share of the paper's, and holds partly from the least that is worth having.
NEAR, LEAST_GAIN = 0.8, 1.1
# A control whose hit rate is nearer than this tells nothing.
LEAST_CONTRAST = 0.02
NO_CONTRAST = "the control does not tell the two sides apart"

Rule = Callable[[list[Cell]], Finding | None]
IsBaseline = Callable[[Cell], bool]


def systems(*names: str) -> IsBaseline:
    return lambda cell: cell.system in names


def ablation(setting: str) -> IsBaseline:
    """Our engine with one setting changed, as in cache=none."""
    name, value = setting.split("=")

    def is_it(cell: Cell) -> bool:
        if not cell.is_own_engine:
            return False
        part = "frontend" if name in cell.config["frontend"] else "system"
        restored = {**cell.config, part: cell.config[part] | {name: ALL_ON.get(name, True)}}
        is_alone = is_optimised(Cell(cell.path, {**cell.result, "config": restored}))
        return is_alone and str(cell.config[part].get(name)) == value

    return is_it


def gain(theirs: float, workload: str, is_baseline: IsBaseline, mode: str = "throughput") -> Rule:
    def rule(cells: list[Cell]) -> Finding | None:
        """Holds at 80% of the paper's gain, and partly from 1.1x."""
        if (found := find_gain(cells, workload, is_baseline, mode)) is None:
            return None
        return Finding(found.estimate.spelled(), _near(theirs, found.estimate), found, found.caveats)

    return rule


def chat(is_baseline: IsBaseline) -> Rule:
    def outcome(short: float, long: float) -> Outcome:
        return grade(short >= NEAR * 1.85 and long * NEAR <= 1.01, short >= LEAST_GAIN * long)

    def rule(cells: list[Cell]) -> Finding | None:
        """Holds if both are within 20% of the paper's or further apart; partly if short gains 1.1x more
        than long."""
        short, long = (find_gain(cells, f"multi_turn_{kind}", is_baseline) for kind in ("short", "long"))
        if short is None or long is None:
            return None
        ours = f"{short.estimate.spelled()} and {long.estimate.spelled()}"
        found = judged(outcome, short.estimate, long.estimate)
        return Finding(ours, found, [*short, *long], short.caveats + long.caveats)

    return rule


def hit_rates(cells: list[Cell]) -> Finding | None:
    """All in that range; partly if most are."""
    if not (cells := at_the_papers_sizes(cells)):
        return None
    rates = [known(cell.metrics["hit_rate"]) for cell in cells]
    within = [0.495 <= rate < 0.995 for rate in rates]
    ours = f"{min(rates):.0%} to {max(rates):.0%}; {sum(within)} of {len(rates)} in the paper's range"
    return Finding(ours, grade(all(within), 2 * sum(within) > len(within)), cells, _missing(cells))


def share_of_optimum(cells: list[Cell]) -> Finding | None:
    """A mean of 95%; partly from 80%."""
    if not (cells := at_the_papers_sizes(cells)):
        return None
    share = statistics.fmean(reached / optimal for reached, optimal in map(_reached_and_optimal, cells))
    caveats = _missing(cells) + ["nothing was evicted"] * (not any(map(_evicts, cells)))
    return Finding(f"{share:.1%}", grade(share >= 0.95, share >= NEAR), cells, caveats)


def theorem(cells: list[Cell]) -> Finding | None:
    """Equal, in a pool that evicts and where arrival order falls short; partly within 1%."""
    batches = [cell for cell in cells if cell.config["concurrency"] >= cell.result["workload"]["size"]]
    offline = [cell for cell in batches if cell.config["system"].get("lockstep")]  # All wait before a step.
    if (pair := find_gain(offline, "mmlu", ablation("schedule=fcfs"))) is None:
        return None
    (reached, optimal), (control, _) = map(_reached_and_optimal, pair)
    has_contrast = _evicts(pair.ours) and control < optimal - LEAST_CONTRAST
    ours = f"{reached:.2%} of an optimal {optimal:.2%}; arrival order gets {control:.2%}"
    rounds = Estimate.of_mean(pair.ours.by_round("hit_rate").values())
    found = judged(lambda rate: grade(rate >= optimal - 1e-5, rate >= 0.99 * optimal), rounds)
    return Finding(ours, found, pair, [NO_CONTRAST] * (not has_contrast))


def larger_model(cells: list[Cell]) -> Finding | None:
    """It needs those GPUs. It would hold at 1.1x on every workload."""
    gains = [gain for workload in BARS if (gain := find_gain(cells, workload, is_plain))]
    if not gains:
        return None
    least, most = (pick((one.estimate for one in gains), key=lambda one: one.value) for pick in (min, max))
    found = judged(lambda low, high: grade(low >= LEAST_GAIN, high >= LEAST_GAIN), least, most)
    caveats = _missing([one.ours for one in gains]) + [caveat for one in gains for caveat in one.caveats]
    return Finding(
        f"{least.spelled()} to {most.spelled()}", found, [c for one in gains for c in one], caveats
    )


def more_hits(cells: list[Cell]) -> Finding | None:
    """All three rank correlations reach 0.8 in every round; partly if one does."""
    by_depth = [
        one for one in groups_of(cells) if len({c.config["system"].get("cache_depth") for c in one}) > 3
    ]
    if not (cells := max(by_depth, key=soundness, default=[])):
        return None
    names, rounds = ["hit_rate", "batch_size", "output_tokens_per_s", "ttft_s.mean"], []
    for number in sorted(set.intersection(*(set(cell.rounds) for cell in cells))):
        table = pd.DataFrame(dict(flattened(cell.rounds[number])) for cell in cells)[names].astype(float)
        table["ttft_s.mean"] *= -1  # Sooner is better.
        rounds.append(list(table.corr("spearman")["hit_rate"].fillna(0))[1:])
    if not rounds:
        return None
    ranks = [
        Estimate(statistics.median(each), (min(each), max(each)) if len(each) > 1 else None)
        for each in zip(*rounds, strict=True)
    ]
    rates = [known(cell.metrics["hit_rate"]) for cell in cells]
    ours = "Rank correlations of " + ", ".join(rank.spelled(unit="") for rank in ranks)
    found = judged(lambda *each: grade(min(each) >= NEAR, max(each) >= NEAR), *ranks)
    return Finding(ours, found, cells, [NO_CONTRAST] * (max(rates) - min(rates) < 0.5))


def every_part(cells: list[Cell]) -> Finding | None:
    """Each of the six ablations costs 1.1x on some workload; partly if some do and some do on none."""
    used: list[Cell] = []
    parts, caveats, are_needed = [], [], []
    for setting in FIG8C:
        found = [one for name in FIG8C_WORKLOADS if (one := find_gain(cells, name, ablation(setting)))]
        if not found:
            continue
        if setting.startswith("schedule") and not any(_evicts(one.baseline) for one in found):
            caveats.append(NO_CONTRAST)
        worst = max(found, key=lambda one: (one.estimate.interval or [one.estimate.value])[0])
        parts.append(f"{setting} {worst.estimate.spelled()} on {worst.ours.workload}")
        used += worst
        caveats += worst.caveats
        costs = {judged(lambda loss: grade(loss >= LEAST_GAIN, False), one.estimate) for one in found}
        are_needed.append(True if "yes" in costs else None if None in costs else False)
    if len(parts) < 2:
        return None
    caveats += ["an ablation is missing"] * (len(parts) < len(FIG8C))
    is_open = None in are_needed and not {True, False} <= {*are_needed}
    return Finding(
        "; ".join(parts), None if is_open else grade(all(are_needed), any(are_needed)), used, caveats
    )


def tree_overhead(cells: list[Cell]) -> Finding | None:
    """Under 0.3%, over 100 requests of 100 prompt tokens or more that share little; partly under 1%."""
    timed = [cell for cell in cells if cell.metrics.get("tree_share") is not None and is_optimised(cell)]
    unshared = [
        cell for cell in timed if cell.workload == "sharegpt" or cell.config["workload"].get("shared") == 0
    ]
    if not unshared:
        return None

    def is_large(cell: Cell) -> bool:
        counts = cell.result["counts"]
        return counts["programs"] >= 100 and (counts["prompt_tokens"] or 0) >= 1e4

    cell = max(unshared, key=lambda one: (is_large(one), one.workload == "sharegpt", soundness([one])))
    share = Estimate.of_mean(cell.by_round("tree_share").values())
    found = judged(lambda one: grade(one < 0.003, one < 0.01), share)
    return Finding(share.spelled("{:.3%}", ""), found, [cell], ["too few tokens"] * (not is_large(cell)))


def speculation(cells: list[Cell]) -> Finding | None:
    """Holds at 80% of the paper's gain, and partly from 1.1x."""
    by_setting = ({cell.config["frontend"]["speculate"]: cell for cell in one} for one in groups_of(cells))
    pairs = [(one[True], one[False]) for one in by_setting if len(one) == 2]
    billed = [pair for pair in pairs if all(any(cell.by_round("prompt_tokens").values()) for cell in pair)]
    if not billed:
        return None
    speculating, plain = max(billed, key=soundness)
    tokens = (cell.by_round("prompt_tokens") for cell in (plain, speculating))
    saving = Ratio.of_rounds(*tokens).estimate
    caveats = ["the answers differ"] * (speculating.answers() != plain.answers())
    return Finding(f"{saving.spelled()} fewer input tokens", _near(3, saving), [speculating, plain], caveats)


def router(cells: list[Cell]) -> Finding | None:
    """Partly, at 95% of one engine's hit rate. Scaling needs a device for each replica."""

    def routing(cell: Cell) -> str | None:
        system = cell.config["system"]
        return system.get("router", "prefix") if system.get("replicas", 1) > 1 else None

    mmlu = [cell for cell in cells if cell.workload == "mmlu" and cell.is_own_engine]
    by_routing = ({routing(cell): cell for cell in group} for group in groups_of(mmlu))
    whole = [[one[None], one["prefix"], one["round_robin"]] for one in by_routing if len(one) == 3]
    if not whole:
        return None
    used = max(whole, key=soundness)
    alone, routed, dealt = (cell.by_round("hit_rate") for cell in used)
    kept, control = (Ratio.of_rounds(rates, alone).estimate for rates in (routed, dealt))
    ours = f"{kept.spelled('{:.1%}', '')} of one engine's hit rate, and round robin {control.value:.1%}"
    found = judged(lambda share: grade(False, share >= 0.95), kept)
    return Finding(ours, found, used, [NO_CONTRAST] * (control.value >= 0.95))


def at_the_papers_sizes(cells: Sequence[Cell]) -> list[Cell]:
    """A cell for each workload of Figure 13."""
    fitting = [
        cell
        for cell in cells
        if cell.workload in BARS
        and is_optimised(cell)
        and (cell.config["scale"], cell.config["mode"]) == ("paper", "throughput")
        and cell.config["workload"].get("size") is None
    ]
    return list({one.workload: one for one in sorted(fitting, key=lambda one: soundness([one]))}.values())


def _near(theirs: float, ours: Estimate) -> Outcome | None:
    return judged(lambda factor: grade(factor >= NEAR * theirs, factor >= LEAST_GAIN), ours)


def _missing(cells: Sequence[Cell]) -> list[str]:
    return [f"{len(cells)} of {len(BARS)} workloads ran"] * (len(cells) < len(BARS))


def _evicts(cell: Cell) -> bool:
    return bool(cell.result["counts"].get("evicted_tokens"))


def _reached_and_optimal(cell: Cell) -> tuple[float, float]:
    return known(cell.metrics["hit_rate"]), known(cell.metrics["optimal_hit_rate"])
