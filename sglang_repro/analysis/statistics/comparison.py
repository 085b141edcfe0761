"""The table that ends a sweep: each system against our engine, with whatever weakens that comparison."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

from rich import box
from rich.table import Table
from rich.text import Text

from sglang_repro.analysis.markup.markdown import printable
from sglang_repro.analysis.paper.optimisations import ENGINES
from sglang_repro.analysis.statistics.ratio import Ratio
from sglang_repro.protocol import NO_CACHED_TOKENS
from sglang_repro.results.cells import Cell, precision_of, quality_of, tokens_of
from sglang_repro.results.migrations import warning_kinds
from sglang_repro.results.record import Settings

# Near-ties part few greedy outputs. Below this share, something else is at work.
LEAST_AGREEMENT = 0.9
MOST_UNEQUAL_WORK = 0.02
# Where one answer makes up more than this, two systems would agree by chance.
MOST_UNIFORM = 0.75
PAST_THE_LIMIT = 1.25  # The ceilings themselves are this uncertain.
# So that nobody takes our engine for the authors' own.
OUR_NAMES = {"sglang": "sglang-repro", "sglang_plain": "sglang-repro, plain"}
LABELS = ("_target_", "name", "label", "program_share")
OWN_SETTINGS = ("system", "frontend", "out", "resume")
NOTE_BY_WARNING = {"unequal work": "replies NOT AS LONG as asked", "client": "the client was the limit"}
FIGURES = ("Programs/s", "Ours is faster by", "Of the limit", "Answers agree", "Prompt", "Cached", "Output")


def comparison_rows(cells: list[Cell]) -> list[dict[str, str]]:
    rows, has_ours = [], any(cell.system in ENGINES for cell in cells)
    names = [name if has_ours else name.replace("Ours", "The first") for name in (*FIGURES, "Notes")]
    for cell, group, shown in _in_groups(cells):
        figures = dict(zip(names, _figures(cell, reference_of(cell, group)), strict=True))
        rows.append({"Workload": workload_name(cell, cells), "System": system_name(cell, shown), **figures})
    return rows


def rich_table(rows: list[dict[str, str]]) -> Table:
    table = Table(*rows[0], box=box.MARKDOWN)
    for row in rows:
        table.add_row(*(Text(printable(text)) for text in row.values()))
    return table


def groups_of(cells: Sequence[Cell]) -> list[list[Cell]]:
    """Those of a sweep that differ only in their system."""
    groups: dict[tuple[Path, str], list[Cell]] = {}
    for cell in cells:
        shared = {key: value for key, value in cell.config.items() if key not in OWN_SETTINGS}
        groups.setdefault((cell.path.parent, json.dumps(shared, sort_keys=True)), []).append(cell)
    return list(groups.values())


def _in_groups(cells: list[Cell]) -> Iterator[tuple[Cell, list[Cell], list[Cell]]]:
    """Each cell that is shown, its group, and the shown ones of that."""
    for group in groups_of(cells):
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
        reference = reference_of(cell, group, on_one_scale=on_one_scale)
        if cell.is_measured and reference and reference is not cell and (ratio := _ratio(reference, cell)):
            found.append(SpeedUp(cell, _variant(cell, reference), ratio.factor, ratio.interval, reference))
    return found


def _ratio(reference: Cell, cell: Cell) -> Ratio | None:
    """There is none over a capacity of 0, or one that is not known."""
    sides = reference.speeds, cell.speeds
    return Ratio.of_rounds(*sides) if all(side and all(side.values()) for side in sides) else None


def _lead(reference: Cell, cell: Cell) -> str:
    if ratio := _ratio(reference, cell):
        interval = "{:.2f} to {:.2f}".format(*ratio.interval) if ratio.interval else "one round"
        return f"{ratio.factor:.2f}x ({interval})" + f" in {cell.judged_by}" * (
            cell.judged_by != "throughput"
        )
    if not (reference.speeds and cell.speeds):
        return "n/a"
    ours, theirs = (median(one.speeds.values()) for one in (reference, cell))
    outcome = "wins" if ours > theirs else "loses" if ours < theirs else "ties"
    return f"{outcome} in capacity: {ours:g} against {theirs:g}"


def _variant(cell: Cell, reference: Cell) -> str:
    if cell.label != reference.label:
        return display_name(cell)
    settings = _differing(cell, [reference], _system_settings)
    if settings == {"dtype": "auto"}:
        return f"{display_name(cell)} in {precision_of(cell.result)}"
    return " ".join(differences(cell, [reference], _system_settings)) or display_name(cell)


def reference_of(cell: Cell, group: list[Cell], *, on_one_scale: bool = False) -> Cell | None:
    """Our engine at the nearest precision, or else the first system, on the same programs.

    Our own cells, and bars side by side, all have one reference: that of the first peer, if there is one.
    """
    same = on_the_same_programs(cell, group)
    if on_one_scale or cell.system == "sglang":
        cell = next((one for one in same if one.system != "sglang"), next(iter(same), cell))
    ours = [one for one in same if one.system == "sglang"]
    return min(ours, key=lambda one: bits_of(one) != bits_of(cell), default=next(iter(same), None))


def on_the_same_programs(cell: Cell, group: list[Cell]) -> list[Cell]:
    fingerprint = cell.result["workload"].get("fingerprint")
    return [one for one in group if one.is_measured and one.result["workload"]["fingerprint"] == fingerprint]


def bits_of(cell: Cell) -> str:
    """8, 16 or 32; empty if it is not known."""
    return "".join(filter(str.isdigit, (precision_of(cell.result) or "").partition(" ")[0]))


def _figures(cell: Cell, reference: Cell | None) -> list[str]:
    result = cell.result
    if not cell.is_measured:
        reason = cell.reason or "no program ended in the time allowed"
        return [*[""] * len(FIGURES), f"{'unsupported' if cell.is_unsupported else 'failed'}: {reason[:200]}"]
    notes, ratio, agreement = list(_own_notes(cell)), "", ""
    if reference is not None and reference is not cell:
        ratio = _lead(reference, cell)
        agreement, doubts = _agreement(cell, reference)
        notes += [*doubts, *_inequalities(cell, reference)]
    shown = ["n/a" if count is None else f"{count:,.0f}" for count in tokens_of(result).values()]
    # Another system's limit is that of the same programs on our engine.
    limit = (_limit(cell) or _limit(reference or cell)) if result["status"] == "ok" else None
    if limit and limit > PAST_THE_LIMIT * result["metrics"]["duration_s"]:
        notes.append("PAST THE LIMIT: it did less work, or on other hardware")
    share = f"{limit / result['metrics']['duration_s']:.0%}" if limit else "n/a"
    # A search's own throughput is that of whichever run it kept.
    rate = cell.figure("capacity" if cell.judged_by == "capacity" else "programs_per_s")
    return ["n/a" if rate is None else f"{rate:.3g}", ratio, share, agreement, *shown, "; ".join(notes)]


def _limit(cell: Cell) -> float | None:
    """The strictest of its rounds': ceilings that were measured in a slow spell would flatter."""
    return min(filter(None, cell.by_round("roofline.limit_s").values()), default=None)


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
    if warm := result.get("warm"):
        yield f"its first, cold round; later ones hit {warm['metrics']['hit_rate']:.1%}"
    yield from (note for kind, note in NOTE_BY_WARNING.items() if kind in warning_kinds(result))
    if retried := sum(cell.tally("retried_calls")):
        yield f"{retried} calls RETRIED"
    if lost := sum(cell.tally("lost_replicas")):
        yield f"{lost} replicas LOST"


def _inequalities(cell: Cell, reference: Cell) -> Iterator[str]:
    ours, theirs = reference.result, cell.result
    if ours["system"]["name"] != "sglang":
        yield f"against {system_name(reference, [reference, cell])}"
    yield from (f"UNEQUAL {kind.upper()} ({more:+.0%})" for kind, more in unequal_work(cell, reference))
    if bits_of(cell) != bits_of(reference):
        yield f"{precision_of(theirs) or 'unknown dtype'}: ranked apart"
    if (device := theirs["system"].get("device")) != ours["system"].get("device"):
        yield f"{device or 'unknown device'}: ranked apart"
    if not took_turns(cell, reference):
        yield "not in alternating rounds"


def unequal_work(cell: Cell, reference: Cell) -> Iterator[tuple[str, float]]:
    """Each kind of token that it has more or fewer of, and by what share."""
    for kind in ("prompt", "output"):
        ours, theirs = tokens_of(reference.result)[kind], tokens_of(cell.result)[kind]
        if ours and theirs is not None and abs(ours - theirs) > MOST_UNEQUAL_WORK * ours:
            yield kind, theirs / ours - 1


def took_turns(cell: Cell, other: Cell) -> bool:
    return "sweep" in cell.result and cell.result["sweep"] == other.result.get("sweep")


def system_name(cell: Cell, group: list[Cell]) -> str:
    namesakes = [other for other in group if other.label == cell.label]
    return " ".join([display_name(cell), *differences(cell, namesakes, _system_settings)])


def display_name(cell: Cell) -> str:
    return OUR_NAMES.get(cell.label, cell.label)


def workload_name(cell: Cell, cells: Sequence[Cell]) -> str:
    return " ".join([cell.workload, *differences(cell, of_workload(cell, cells), _run_settings)])


def set_up(cells: Sequence[Cell]) -> str:
    def of(cell: Cell) -> str:
        system, hardware = cell.result["system"], cell.result["environment"]["hardware"]
        model = cell.result["model"]["path"].rstrip("/").rpartition("/")[2]
        if cell.is_simulated:
            several = f"{ranks} x " if (ranks := cell.config["system"].get("tp", 1)) > 1 else ""
            return f"SIMULATED: {model} on {several}{system['hardware']}"
        machine = system.get("gpu") or f"{hardware['cores']} cores of {hardware['cpu']}"
        return f"Measured: {model} on {'a server' if cell.system == 'openai' else machine}"

    ours = [cell for cell in cells if cell.system in ENGINES]
    return "; ".join(dict.fromkeys(map(of, ours or cells)))


def _system_settings(config: Settings) -> Settings:
    return {key: value for key, value in (config["system"] | config["frontend"]).items() if key not in LABELS}


def _run_settings(config: Settings) -> Settings:
    keys = ("mode", "rate", "burstiness", "scale", "shuffle", "concurrency", "seed", "device", "repeats")
    return {**{key: config.get(key) for key in keys}, **config["workload"], "model": config["model"]["path"]}


def of_workload(cell: Cell, cells: Sequence[Cell]) -> list[Cell]:
    return [other for other in cells if other.workload == cell.workload]


def differences(cell: Cell, others: list[Cell], settings: Callable[[Settings], Settings]) -> list[str]:
    return [f"{key}={value}" for key, value in _differing(cell, others, settings).items()]


def _differing(cell: Cell, others: list[Cell], settings: Callable[[Settings], Settings]) -> Settings:
    own, rest = settings(cell.config), [settings(other.config) for other in others]
    return {key: value for key, value in own.items() if any(other.get(key) != value for other in rest)}
