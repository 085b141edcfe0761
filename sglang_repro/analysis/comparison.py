"""The table that ends a sweep: each system against our engine, with whatever weakens that comparison."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from rich import box
from rich.table import Table
from rich.text import Text

from sglang_repro.analysis.markdown import printable
from sglang_repro.analysis.ratio import Ratio
from sglang_repro.protocol import NO_CACHED_TOKENS
from sglang_repro.results.cells import Cell, precision_of, quality_of, tokens_of
from sglang_repro.results.record import Settings

# Near-ties part few greedy outputs. Below this share, something else is at work.
LEAST_AGREEMENT = 0.9
MOST_UNEQUAL_WORK = 0.02
# Where one answer makes up more than this, two systems would agree by chance.
MOST_UNIFORM = 0.75
PAST_THE_LIMIT = 1.25  # The ceilings themselves are this uncertain.
LABELS = ("_target_", "name", "label", "program_share")
OWN_SETTINGS = ("system", "frontend", "out", "resume")
FIGURES = ("Programs/s", "Ours is faster by", "Of the limit", "Answers agree", "Prompt", "Cached", "Output")


def comparison_rows(cells: list[Cell]) -> list[dict[str, str]]:
    rows = []
    for cell, group, shown in _in_groups(cells):
        workload = " ".join([cell.workload, *differences(cell, of_workload(cell, cells), _run_settings)])
        figures = zip((*FIGURES, "Notes"), _figures(cell, reference_of(cell, group)), strict=True)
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
        table.add_row(*(Text(printable(text)) for text in row.values()))
    return table


def _in_groups(cells: list[Cell]) -> Iterator[tuple[Cell, list[Cell], list[Cell]]]:
    """Each cell, those of its sweep that differ from it only in their system, and the shown ones of these."""
    groups: dict[tuple[Path, str], list[Cell]] = {}
    for cell in cells:
        shared = {key: value for key, value in cell.config.items() if key not in OWN_SETTINGS}
        groups.setdefault((cell.path.parent, json.dumps(shared, sort_keys=True)), []).append(cell)
    for group in groups.values():
        shown = [cell for cell in group if not cell.result.get("is_companion")]
        yield from ((cell, group, shown) for cell in shown)


class SpeedUp(NamedTuple):
    cell: Cell
    name: str
    factor: float
    """By which the reference is faster."""
    interval: tuple[float, float] | None
    reference: Cell


def speed_ups(cells: list[Cell], *, on_one_scale: bool = False) -> list[SpeedUp]:
    """Of each measured cell that has a reference other than itself."""
    found = []
    for cell, group, _ in _in_groups(cells):
        reference = (_common_reference if on_one_scale else reference_of)(cell, group)
        if cell.is_measured and reference and reference is not cell:
            ratio = Ratio(reference.speeds, cell.speeds)
            found.append(SpeedUp(cell, _variant(cell, reference), ratio.factor, ratio.interval, reference))
    return found


def _variant(cell: Cell, reference: Cell) -> str:
    if cell.label != reference.label:
        return cell.label
    return " ".join(differences(cell, [reference], _system_settings)) or cell.label


def _keeps_to_target(cell: Cell) -> bool:
    if not cell.is_measured or cell.result["status"] != "ok":
        return False
    value = cell.figure(cell.config["target"]["metric"])
    return value is not None and value <= cell.config["target"]["seconds"]


def reference_of(cell: Cell, group: list[Cell]) -> Cell | None:
    """Our engine at the nearest precision, or else the first system, on the same programs."""
    if cell.system == "sglang":
        return _common_reference(cell, group)
    same = _on_the_same_programs(cell, group)
    ours = [one for one in same if one.system == "sglang"]
    return min(ours, key=lambda one: _bits(one) != _bits(cell), default=next(iter(same), None))


def _common_reference(cell: Cell, group: list[Cell]) -> Cell | None:
    """One for all on these programs, as bars side by side need: that of the first peer, if there is one."""
    same = _on_the_same_programs(cell, group)
    peers = (reference_of(one, same) for one in same if one.system != "sglang")
    return next(peers, next(iter(same), None))


def _on_the_same_programs(cell: Cell, group: list[Cell]) -> list[Cell]:
    fingerprint = cell.result["workload"].get("fingerprint")
    return [one for one in group if one.is_measured and one.result["workload"]["fingerprint"] == fingerprint]


def _bits(cell: Cell) -> str:
    """8, 16 or 32; empty if it is not known."""
    return "".join(filter(str.isdigit, (precision_of(cell.result) or "").partition(" ")[0]))


def _figures(cell: Cell, reference: Cell | None) -> list[str]:
    result = cell.result
    if not cell.is_measured:
        reason = cell.reason or "no program ended in the time allowed"
        return [*[""] * len(FIGURES), f"{'unsupported' if cell.is_unsupported else 'failed'}: {reason[:200]}"]
    notes, ratio, agreement = list(_own_notes(cell)), "", ""
    if reference is not None and reference is not cell:
        found = Ratio(reference.speeds, cell.speeds)
        interval = "{:.2f} to {:.2f}".format(*found.interval) if found.interval else "one round"
        ratio = f"{found.factor:.2f}x ({interval})"
        agreement, doubts = _agreement(cell, reference)
        notes += [*doubts, *_inequalities(cell, reference)]
    shown = ["n/a" if count is None else f"{count:,.0f}" for count in tokens_of(result).values()]
    # Another system's limit is that of the same programs on our engine.
    limit = (_limit(cell) or _limit(reference or cell)) if result["status"] == "ok" else None
    if limit and limit > PAST_THE_LIMIT * result["metrics"]["duration_s"]:
        notes.append("PAST THE LIMIT: it did less work, or on other hardware")
    share = f"{limit / result['metrics']['duration_s']:.0%}" if limit else "n/a"
    return [f"{result['metrics']['programs_per_s']:.3g}", ratio, share, agreement, *shown, "; ".join(notes)]


def _limit(cell: Cell) -> float | None:
    """The strictest of its rounds': ceilings that were measured in a slow spell would flatter."""
    return min(filter(None, (one.get("roofline", {}).get("limit_s") for one in cell.rounds)), default=None)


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
        yield "SIMULATED"
    if cell.system == "openai" and result["counts"]["cached_tokens"] is None:
        yield NO_CACHED_TOKENS
    if retried := sum(cell.tally("retried_calls")):
        yield f"{retried} calls RETRIED"
    if lost := sum(cell.tally("lost_replicas")):
        yield f"{lost} replicas LOST"


def _inequalities(cell: Cell, reference: Cell) -> Iterator[str]:
    ours, theirs = reference.result, cell.result
    if ours["system"]["name"] != "sglang":
        yield f"against {system_name(reference, [reference, cell])}"
    for kind in ("prompt", "output"):
        a, b = tokens_of(ours)[kind], tokens_of(theirs)[kind]
        if a and b is not None and abs(a - b) > MOST_UNEQUAL_WORK * a:
            yield f"UNEQUAL {kind.upper()} ({b / a - 1:+.0%})"
    if _bits(cell) != _bits(reference):
        yield f"{precision_of(theirs) or 'unknown dtype'}: ranked apart"
    if (device := theirs["system"].get("device")) != ours["system"].get("device"):
        yield f"{device or 'unknown device'}: ranked apart"
    if ours.get("sweep") is None or ours["sweep"] != theirs.get("sweep"):
        yield "not in alternating rounds"


def system_name(cell: Cell, group: list[Cell]) -> str:
    namesakes = [other for other in group if other.label == cell.label]
    return " ".join([cell.label, *differences(cell, namesakes, _system_settings)])


def _system_settings(config: Settings) -> Settings:
    return {key: value for key, value in (config["system"] | config["frontend"]).items() if key not in LABELS}


def _run_settings(config: Settings) -> Settings:
    plain = {
        key: config[key] for key in ("mode", "rate", "scale", "concurrency", "seed", "device", "repeats")
    }
    return {**plain, **config["workload"], "model": config["model"]["path"]}


def of_workload(cell: Cell, cells: Sequence[Cell]) -> list[Cell]:
    return [other for other in cells if other.workload == cell.workload]


def differences(cell: Cell, others: list[Cell], settings: Callable[[Settings], Settings]) -> list[str]:
    own, rest = settings(cell.config), [settings(other.config) for other in others]
    return [f"{key}={value}" for key, value in own.items() if any(other.get(key) != value for other in rest)]
