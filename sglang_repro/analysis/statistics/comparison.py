"""The table that ends a sweep: each system against our engine, with whatever weakens that comparison."""

import math
from collections import Counter
from collections.abc import Iterator
from statistics import fmean, geometric_mean, median

from sglang_repro.analysis.statistics.labels import (
    differences,
    is_same_system,
    run_settings,
    system_name,
    workload_name,
)
from sglang_repro.analysis.statistics.pairing import (
    bits_of,
    in_groups,
    is_reference,
    reference_of,
    speed_ratio,
    took_turns,
    unequal_work,
)
from sglang_repro.analysis.statistics.ratio import Estimate
from sglang_repro.analysis.statistics.seeds import over_seeds, seed_note
from sglang_repro.protocol import NO_CACHED_TOKENS
from sglang_repro.results.cells import Cell, precision_of, quality_of, simulation_error_of, tokens_of
from sglang_repro.results.migrations import warning_kinds

# Near-ties part few greedy outputs. Below this share, something else is at work.
LEAST_AGREEMENT = 0.9
# Where one answer makes up more than this, two systems would agree by chance.
MOST_UNIFORM = 0.75
PAST_THE_LIMIT = 1.25  # The ceilings themselves are this uncertain.
ARITHMETIC = (
    "same_bits",
    "dtype",
    "quantization",
    "instructions",
    "jump_forward",
    "jump_tokens",
    "model_impl",
)
NOTE_BY_WARNING = {"unequal work": "replies NOT AS LONG as asked", "client": "the client was the limit"}
SPEED, LEAD, ROOFLINE, AGREEMENT = "Programs/s", "Ours is faster by", "Share of roofline", "Answers agree"
COMPARED = {"throughput": "programs_per_s", "mean latency": "latency_s.mean", "capacity": "capacity"}
TOKENS = ("Prompt tokens", "Cached tokens", "Output tokens")
# Where programs arrive at given times, programs a second would tell only how long the last took to drain.
OF_PACED = {
    "Mean first token (s)": ("ttft_s.mean", "{:.3g}"),
    "p99 first token (s)": ("ttft_s.p99", "{:.3g}"),
    "p99 token gap (s)": ("itl_s.p99", "{:.3g}"),
    "Mean program latency (s)": ("latency_s.mean", "{:.3g}"),
    "Goodput (calls/s)": ("goodput", "{:.3g}"),
    "Cost of 1M tokens": ("cost_per_million_tokens", "{:.3g}"),
    "Hit rate": ("hit_rate", "{:.1%}"),
}


def comparison_rows(cells: list[Cell]) -> list[dict[str, str]]:
    cells, rows = over_seeds(cells), []
    listed = list(in_groups(cells))
    for cell, group, shown in listed:
        # A cell that is alone, as after Ctrl-C, is named as its system is in another group.
        beside = [shown] if len(shown) > 1 else [one for twin, _, one in listed if is_same_system(cell, twin)]
        names = {"Workload": workload_name(cell, cells), "System": system_name(cell, max(beside, key=len))}
        rows.append(names | _figures(cell, group))
    columns = ["Workload", "System", SPEED, *OF_PACED, LEAD, ROOFLINE, AGREEMENT, *TOKENS, "Notes"]
    titles = {name: name for name in columns if any(name in row for row in rows)}
    if LEAD in titles and not any(map(is_reference, cells)):
        titles[LEAD] = LEAD.replace("Ours", "The first")
    return [{title: row.get(name, "") for name, title in titles.items()} for row in rows]


def _lead(reference: Cell, cell: Cell) -> str:
    if ratio := speed_ratio(reference, cell):
        interval = "{:.2f} to {:.2f}".format(*ratio.interval) if ratio.interval else "one round"
        measure = "" if cell.judged_by == "throughput" else f" in {cell.judged_by}"
        return f"{ratio.factor:.2f}x ({interval}){measure}"
    if not (reference.speeds and cell.speeds):
        return "n/a"
    ours, theirs = (median(one.speeds.values()) for one in (reference, cell))
    outcome = "wins" if ours > theirs else "loses" if ours < theirs else "ties"
    return f"{outcome} in capacity: {ours:g} against {theirs:g}"


def _figures(cell: Cell, group: list[Cell]) -> dict[str, str]:
    result, reference = cell.result, reference_of(cell, group)
    if not cell.is_measured:
        return {"Notes": f"{'unsupported' if cell.is_unsupported else 'failed'}: {cell.reason!s:.200}"}
    notes, ratio, agreement = list(_own_notes(cell)), "", ""
    if reference is not None and reference is not cell:
        ratio = _lead(reference, cell)
        agreement, caveats = _agreement(cell, reference)
        notes += [*caveats, *_pairing(cell, reference, group), *_inequalities(cell, reference)]
    if cell.is_paced:
        paced = {title: _mean(cell, *how) for title, how in OF_PACED.items() if cell.by_round(how[0])}
        return paced | {LEAD: ratio, "Notes": "; ".join(notes)}
    shown = ["n/a" if count is None else f"{count:,.0f}" for count in tokens_of(result).values()]
    # Another system's limit is that of the same programs on our engine.
    alike = cell if cell.is_looped else reference or cell
    limit = (least_limit(cell) or least_limit(alike)) if result["status"] == "ok" else None
    if limit and limit > PAST_THE_LIMIT * result["metrics"]["duration_s"]:
        notes.append("PAST THE LIMIT: it did less work, or on other hardware")
    share = f"{limit / result['metrics']['duration_s']:.0%}" if limit else "n/a"
    # A search's own throughput is that of whichever run it kept.
    rate = _mean(cell, COMPARED[cell.judged_by], "{:.3g}")
    figures = {SPEED: rate, LEAD: ratio, ROOFLINE: share, AGREEMENT: agreement, "Notes": "; ".join(notes)}
    return figures | dict(zip(TOKENS, shown, strict=True))


def shown_figure(cell: Cell, name: str) -> float | None:
    """What the cell is judged by is a geometric mean of its rounds, as the ratio is. The rest are medians."""
    rounds = cell.by_round(name).values()
    if cell.seed_matters and rounds:
        return fmean(rounds)
    is_compared = name == COMPARED[cell.judged_by] and rounds and all(rounds) and name != "capacity"
    return geometric_mean(rounds) if is_compared else cell.figure(name)


def _mean(cell: Cell, name: str, form: str) -> str:
    if (value := shown_figure(cell, name)) is None:
        return "n/a"
    if not cell.seed_matters:
        return form.format(value)
    return Estimate.of_mean(cell.by_round(name).values()).spelled(form, "")


def _pairing(cell: Cell, reference: Cell, group: list[Cell]) -> Iterator[str]:
    """Whatever a reader needs to get from the two figures to their ratio."""
    ours, theirs = (shown_figure(one, COMPARED[cell.judged_by]) for one in (reference, cell))
    if reference.result.get("is_companion"):
        yield f"against {ours or 0:.3g} for ours on the same programs"
    elif not is_reference(reference) or reference_of(reference, group) is not reference:
        yield "against " + system_name(reference, [cell] if reference.label == cell.label else group)
    if driven := differences(cell, [reference], run_settings):
        yield f"driven with {' '.join(driven)}"
    if ours and theirs and (ratio := speed_ratio(reference, cell)):
        quotient = theirs / ours if cell.judged_by == "mean latency" else ours / theirs
        if not math.isclose(quotient, ratio.factor, rel_tol=0.005):
            paired = "seed" if cell.seeds > 1 else "round"
            yield f"the ratio pairs {ratio.rounds} of their {paired}s, so it is not the figures' quotient"


def least_limit(cell: Cell) -> float | None:
    """The shortest roofline time of its rounds: ceilings measured in a slow spell would flatter."""
    return min(filter(None, cell.by_round("roofline.limit_s").values()), default=None)


def _agreement(cell: Cell, reference: Cell) -> tuple[str, list[str]]:
    ours, theirs = reference.answers(), cell.answers()
    both = ours.keys() & theirs.keys()
    if cell.result["workload"]["is_sampled"] or not both:
        return "n/a", ["sampled"] if both else []
    equal = sum(ours[call] == theirs[call] for call in both)
    least = 1 if _compute_alike(cell, reference) else LEAST_AGREEMENT
    caveats = ["ANSWERS DIFFER"] * (equal < least * len(both))
    if len(both) > 1 and max(Counter(str(ours[call]) for call in both).values()) > MOST_UNIFORM * len(both):
        caveats.append("answers hardly vary")
    return f"{equal} of {len(both)}", caveats


def _compute_alike(*cells: Cell) -> bool:
    """Whether the two do the very same arithmetic, so that not even a near-tie can part their answers."""
    ours, theirs = (cell.config["system"] | cell.result["system"] for cell in cells)
    return bool(ours.get("same_bits")) and all(ours.get(name) == theirs.get(name) for name in ARITHMETIC)


def _own_notes(cell: Cell) -> Iterator[str]:
    result = cell.result
    if failed := sum(cell.tally("failed")):
        yield f"{failed} FAILED"
    elif result["status"] != "ok":
        yield "cut short"
    if result["workload"]["size"] < result["workload"]["full_size"]:
        yield f"first {result['workload']['size']} of {result['workload']['full_size']}"
    if result["workload"]["data_source"] == "sample":
        yield "synthetic data"
    if result["system"].get("cache") == "warm":
        yield "warm cache"
    if result["system"].get("build") == "community":
        yield "community build"
    if quality := quality_of(result):
        yield quality
    if cell.is_simulated:
        yield "SIMULATED" + simulation_error_of(result)
    if note := seed_note(cell):
        yield note
    if cell.system == "openai" and result["counts"]["cached_tokens"] is None:
        yield NO_CACHED_TOKENS
    if warm := result.get("warm"):
        yield f"its first, cold round; later ones hit {warm['metrics']['hit_rate']:.1%}"
    yield from (note for kind, note in NOTE_BY_WARNING.items() if kind in warning_kinds(result))
    if (matched := result["counts"].get("uncheckpointed_tokens")) is not None:
        yield f"{matched:,.0f} tokens matched without a checkpoint"
    if retried := sum(cell.tally("retried_calls")):
        yield f"{retried} calls RETRIED"
    if lost := sum(cell.tally("lost_replicas")):
        yield f"{lost} replicas LOST"


def _inequalities(cell: Cell, reference: Cell) -> Iterator[str]:
    ours, theirs = reference.result, cell.result
    yield from (f"UNEQUAL {kind.upper()} ({more:+.0%})" for kind, more in unequal_work(cell, reference))
    if bits_of(cell) != bits_of(reference):
        yield f"{precision_of(theirs) or 'unknown dtype'}: ranked apart"
    if (device := theirs["system"].get("device")) != ours["system"].get("device"):
        yield f"{device or 'unknown device'}: ranked apart"
    if not (took_turns(cell, reference) or (cell.is_simulated and reference.is_simulated)):
        yield "not in alternating rounds"
