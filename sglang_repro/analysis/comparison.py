"""The table that ends a sweep: each system against our engine, with whatever weakens that comparison."""

import json
import math
import statistics
from collections import Counter
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from rich import box
from rich.table import Table
from rich.text import Text
from scipy.stats import t as student

from sglang_repro.analysis.cells import Cell
from sglang_repro.protocol import NO_CACHED_TOKENS

CONFIDENCE = 0.95
# Near-ties part few greedy outputs. Below this share, something else is at work.
LEAST_AGREEMENT = 0.9
MOST_UNEQUAL_WORK = 0.02
# Where one answer makes up more than this, two systems would agree by chance.
MOST_UNIFORM = 0.75
PAST_THE_LIMIT = 1.25  # The ceilings themselves are this uncertain.
LABELS = ("_target_", "name", "label", "program_share")
OWN_SETTINGS = ("system", "frontend", "out", "resume")


def comparison_rows(cells: list[Cell]) -> list[dict[str, str]]:
    columns = (
        "Programs/s",
        "Ours is faster by",
        "Of the limit",
        "Answers agree",
        "Prompt",
        "Cached",
        "Output",
    )
    rows = []
    for group in groups_of(cells):
        shown = [cell for cell in group if not cell.result.get("is_companion")]
        for cell in shown:
            alike = [other for other in cells if other.workload == cell.workload]
            workload = " ".join([cell.workload, *_differences(cell, alike, _run_settings)])
            figures = zip((*columns, "Notes"), _figures(cell, reference_of(cell, group)), strict=True)
            rows.append({"Workload": workload, "System": system_name(cell, shown), **dict(figures)})
    return rows


def load_rows(cells: list[Cell]) -> list[dict[str, str]]:
    """For each system of a sweep of rates: the highest that kept to the target, as did all below it."""
    aimed = [cell for cell in cells if (cell.config.get("target") or {}).get("seconds")]
    series: dict[tuple[str, str, str], list[Cell]] = {}
    for cell in sorted(aimed, key=lambda cell: cell.config["rate"]):
        target = "{metric} within {seconds:g} s".format(**cell.config["target"])
        if not cell.result.get("is_companion"):
            series.setdefault((cell.workload, system_name(cell, aimed), target), []).append(cell)
    rows = []
    for (workload, system, target), rising in series.items():
        kept = list(takewhile(_keeps_to_target, rising))
        highest = f"{kept[-1].config['rate']:g}" if kept else f"below {rising[0].config['rate']:g}"
        highest += " or more" * (kept == rising)
        rows.append({"Workload": workload, "System": system, "Target": target, "Highest rate": highest})
    return rows


def rich_table(rows: list[dict[str, str]]) -> Table:
    table = Table(*rows[0], box=box.MARKDOWN)
    for row in rows:
        table.add_row(*map(Text, row.values()))
    return table


def groups_of(cells: list[Cell]) -> list[list[Cell]]:
    """Cells of one sweep that differ only in their system."""
    groups: dict[tuple[Path, str], list[Cell]] = {}
    for cell in cells:
        shared = {key: value for key, value in cell.config.items() if key not in OWN_SETTINGS}
        groups.setdefault((cell.path.parent, json.dumps(shared, sort_keys=True)), []).append(cell)
    return list(groups.values())


class SpeedUp(NamedTuple):
    cell: Cell
    name: str
    factor: float
    """By which the reference is faster."""
    interval: tuple[float, float] | None
    reference: Cell


def speed_ups(cells: list[Cell]) -> list[SpeedUp]:
    """Of each measured cell that has a reference other than itself."""
    found = []
    for group in groups_of(cells):
        shown = [cell for cell in group if not cell.result.get("is_companion")]
        for cell in shown:
            if cell.is_measured and (reference := reference_of(cell, group)) and reference is not cell:
                ratio = speed_up(speeds(reference), speeds(cell))
                found.append(SpeedUp(cell, _variant(cell, reference), *ratio, reference))
    return found


def _variant(cell: Cell, reference: Cell) -> str:
    if cell.label != reference.label:
        return cell.label
    return " ".join(_differences(cell, [reference], _system_settings)) or cell.label


def _keeps_to_target(cell: Cell) -> bool:
    if not cell.is_measured or cell.result["status"] != "ok":
        return False
    name, statistic = cell.config["target"]["metric"].split(".")
    value = cell.result["metrics"][name][statistic]
    return value is not None and value <= cell.config["target"]["seconds"]


def speed_up(ours: list[float], theirs: list[float]) -> tuple[float, tuple[float, float] | None]:
    """The geometric mean of the rounds' ratios, and Student's interval for it."""
    mean, error, rounds = log_ratio(ours, theirs)
    if rounds < 2:
        return math.exp(mean), None
    margin = student.ppf((1 + CONFIDENCE) / 2, rounds - 1) * error
    return math.exp(mean), (math.exp(mean - margin), math.exp(mean + margin))


def log_ratio(first: list[float], second: list[float]) -> tuple[float, float, int]:
    """Over the rounds that both ran: its mean, the mean's standard error, and their number."""
    logs = [math.log(a / b) for a, b in zip(first, second, strict=False)]
    spread = statistics.stdev(logs) if len(logs) > 1 else math.inf
    return statistics.fmean(logs), spread / math.sqrt(len(logs)), len(logs)


def reference_of(cell: Cell, group: list[Cell]) -> Cell | None:
    """Our engine, or else the first system, on the same programs."""
    fingerprint = cell.result["workload"].get("fingerprint")
    same = [one for one in group if one.is_measured and one.result["workload"]["fingerprint"] == fingerprint]
    return min(same, key=lambda one: one.result["system"]["name"] != "sglang", default=None)


def _figures(cell: Cell, reference: Cell | None) -> list[str]:
    result = cell.result
    if not cell.is_measured:
        reason = (cell.reason or "no program ended in the time allowed").removeprefix("Unsupported: ")
        return [*[""] * 7, f"{'unsupported' if cell.is_unsupported else 'failed'}: {reason[:200]}"]
    notes, ratio, agreement = list(_own_notes(cell)), "", ""
    if reference is not None and reference is not cell:
        factor, interval = speed_up(speeds(reference), speeds(cell))
        ratio = f"{factor:.2f}x" + (
            f" ({interval[0]:.2f} to {interval[1]:.2f})" if interval else " (one round)"
        )
        agreement, doubts = _agreement(cell, reference)
        notes += [*doubts, *_inequalities(cell, reference)]
    tokens = (result["counts"][f"{kind}_tokens"] for kind in ("prompt", "cached", "output"))
    shown = ["n/a" if count is None else f"{count:,.0f}" for count in tokens]
    # Another system's limit is that of the same programs on our engine.
    limit = (_limit(cell) or _limit(reference or cell)) if result["status"] == "ok" else None
    if limit and limit > PAST_THE_LIMIT * result["metrics"]["duration_s"]:
        notes.append("PAST THE LIMIT: it did less work, or on other hardware")
    share = f"{limit / result['metrics']['duration_s']:.0%}" if limit else "n/a"
    return [f"{result['metrics']['programs_per_s']:.3g}", ratio, share, agreement, *shown, "; ".join(notes)]


def _limit(cell: Cell) -> float | None:
    """The strictest of its rounds': ceilings that were measured in a slow spell would flatter."""
    return min(filter(None, (one.get("roofline", {}).get("limit_s") for one in cell.rounds)), default=None)


def speeds(cell: Cell) -> list[float]:
    """Under arrivals the rate is given, and it is latency that differs."""
    by_latency = cell.config["mode"] == "arrivals" or cell.config["workload"].get("timed")
    return [1 / m["latency_s"]["mean"] if by_latency else m["programs_per_s"] for m in cell.rounds]


def _agreement(cell: Cell, reference: Cell) -> tuple[str, list[str]]:
    ours, theirs = reference.answers(), cell.answers()
    both = ours.keys() & theirs.keys()
    if cell.result["workload"]["is_sampled"] or not both:
        return "n/a", ["sampled"] if both else []
    equal = sum(ours[call] == theirs[call] for call in both)
    doubts = ["ANSWERS DIFFER"] * (equal < LEAST_AGREEMENT * len(both))
    if len(both) > 1 and max(Counter(str(ours[call]) for call in both).values()) > MOST_UNIFORM * len(both):
        doubts.append("answers hardly vary")
    return f"{equal} of {len(both)}", doubts


def _own_notes(cell: Cell) -> Iterator[str]:
    result = cell.result
    if failed := sum(repeat["counts"]["failed"] for repeat in result["repeats"]):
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
    if cell.is_simulated:
        yield "SIMULATED"
    if cell.system == "openai" and result["counts"]["cached_tokens"] is None:
        yield NO_CACHED_TOKENS
    if retried := sum(repeat["counts"].get("retried_calls") or 0 for repeat in result["repeats"]):
        yield f"{retried} calls RETRIED"


def _inequalities(cell: Cell, reference: Cell) -> Iterator[str]:
    ours, theirs = reference.result, cell.result
    if ours["system"]["name"] != "sglang":
        yield f"against {system_name(reference, [reference, cell])}"
    for kind in ("prompt", "output"):
        a, b = (one["counts"][f"{kind}_tokens"] for one in (ours, theirs))
        if a and b is not None and abs(a - b) > MOST_UNEQUAL_WORK * a:
            yield f"UNEQUAL {kind.upper()} ({b / a - 1:+.0%})"
    for setting in ("dtype", "device"):
        if (value := theirs["system"].get(setting)) != ours["system"].get(setting):
            yield f"{value or f'unknown {setting}'}: ranked apart"
    if ours.get("sweep") is None or ours["sweep"] != theirs.get("sweep"):
        yield "not in alternating rounds"


def system_name(cell: Cell, group: list[Cell]) -> str:
    namesakes = [other for other in group if other.label == cell.label]
    return " ".join([cell.label, *_differences(cell, namesakes, _system_settings)])


def _system_settings(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in (config["system"] | config["frontend"]).items() if key not in LABELS}


def _run_settings(config: dict[str, Any]) -> dict[str, Any]:
    plain = {
        key: config[key] for key in ("mode", "rate", "scale", "concurrency", "seed", "device", "repeats")
    }
    return {**plain, **config["workload"], "model": config["model"]["path"]}


def _differences(cell: Cell, others: list[Cell], settings: Any) -> list[str]:
    own, rest = settings(cell.result["config"]), [settings(other.result["config"]) for other in others]
    return [f"{key}={value}" for key, value in own.items() if any(other.get(key) != value for other in rest)]
