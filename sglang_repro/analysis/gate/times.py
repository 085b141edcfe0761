"""The gate's checks of time. They count only if the sides ran in alternating rounds, or on virtual time."""

from collections.abc import Iterator, Mapping
from functools import partial
from statistics import median

from sglang_repro.analysis.gate.counts import UNREPORTED, Row, Side, outcome
from sglang_repro.analysis.statistics.ratio import LEAST_ROUNDS, Ratio

TIMES = {
    "speed": "speed",
    "ttft": "ttft_s.mean",
    "ttft_p95": "ttft_s.p95",
    "tpot": "tpot_s.mean",
    "latency_p95": "latency_s.p95",
    "goodput": "goodput",
    "capacity": "capacity",
}
RATES = ("speed", "goodput", "capacity")
NEXT_TO_NOTHING = 1e-9


def time_checks(
    old: Side, new: Side, tolerances: Mapping[str, float], took_turns: bool, alpha: float
) -> Iterator[Row]:
    """Speed has `alpha` to itself, and the other checks share as much again."""
    is_search = new[0].config["mode"] == "search"  # Its other figures are at whatever rate it found.
    chosen = [check for check in TIMES if check in tolerances and (check == "capacity") == is_search]
    rounds = {check: [_rounds(side, TIMES[check]) for side in (old, new)] for check in chosen}
    rounds = {check: sides for check, sides in rounds.items() if sides[0]}
    is_exact = _repeats_exactly(old, new)
    for check, (before, after) in rounds.items():
        is_latency = check == "speed" and new[0].judged_by == "mean latency"
        measure = "mean latency" if is_latency else check.replace("_", " ")
        was, now = (_shown(one, check in RATES, is_latency) for one in (before, after))
        row = partial(Row, measure, was, now)
        ratio = _slowdown(*((before, after) if check in RATES else (after, before))) if after else None
        if old[0].is_simulated and not is_exact:
            yield row("not judged", ": simulated, on this machine's speed or by another version")
        elif not (took_turns or is_exact):
            yield row("not judged", ": the two did not run in alternating rounds")
        elif ratio is None:
            yield row("WORSE", UNREPORTED)
        elif median(before.values()) and not median(after.values()) and check in RATES:
            yield row("WORSE", ": nothing kept to the target")
        elif not is_exact and ratio.rounds < LEAST_ROUNDS:
            yield row("not judged", f": it takes {LEAST_ROUNDS} rounds")
        else:
            is_large = ratio.factor - 1 >= max(tolerances[check], 1e-6)
            has_zero = not (all(before.values()) and all(after.values()))
            change = "a round had 0" if has_zero else f"time {ratio.factor - 1:+.1%}"
            if is_exact:
                yield row(outcome(is_large), f": simulated {change}")
                continue
            is_clear = ratio.p_value < (alpha if check == "speed" else alpha / len(rounds.keys() - {"speed"}))
            yield row(outcome(is_clear and is_large), f": {change}, p = {ratio.p_value:.2g}")


def _rounds(side: Side, name: str) -> dict[int, float]:
    """A figure by round. The rounds are numbered on through all of the side's cells."""
    figures, first = dict[int, float](), 0
    for cell in side:
        own = cell.speeds if name == "speed" else cell.by_round(name)
        figures |= {first + number: figure for number, figure in own.items()}
        first += len(cell.result["repeats"])
    return figures


def _slowdown(*sides: dict[int, float]) -> Ratio:
    return Ratio.of_rounds(*({n: max(one, NEXT_TO_NOTHING) for n, one in side.items()} for side in sides))


def _shown(rounds: dict[int, float], is_rate: bool, is_latency: bool) -> str:
    if not rounds:
        return "n/a"
    figure = median(rounds.values())
    return f"{1 / figure:.3g} s" if is_latency else f"{figure:.3g}{'/s' if is_rate else ' s'}"


def _repeats_exactly(old: Side, new: Side) -> bool:
    """Whether both sides were simulated by one version, on a card rather than on this machine."""
    environments = [side[0].result["environment"] for side in (old, new)]
    versions = {(one["commit"], one.get("packages", {}).get("sglang-repro")) for one in environments}
    hardware = {side[0].simulated_hardware for side in (old, new)}
    return old[0].is_simulated and len(versions) == 1 and "this_machine" not in hardware
