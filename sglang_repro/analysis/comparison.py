"""The table that ends a sweep: each system against our engine, with whatever weakens that comparison."""

import json
import math
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text
from scipy.stats import t as student

CONFIDENCE = 0.95
# Near-ties part few greedy outputs. Below this share, something else is at work.
LEAST_AGREEMENT = 0.9
MOST_UNEQUAL_WORK = 0.02
# Where one answer makes up more than this, two systems would agree by chance.
MOST_UNIFORM = 0.75
LABELS = ("_target_", "name", "label", "program_share")


@dataclass(frozen=True)
class Cell:
    path: Path
    result: dict[str, Any]
    """Or the note of a gap, which has only `workload`, `config`, `status` and `reason`."""

    @property
    def is_measured(self) -> bool:
        return bool(self.result.get("metrics", {}).get("programs_per_s"))

    def lines(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (self.path / "programs.jsonl").read_text().splitlines()]

    def answers(self) -> dict[tuple[Any, ...], Any]:
        """Of each call, in the first repeat."""
        first = (line for line in self.lines() if line["repeat"] == 0 and not line["error"])
        return dict(leaf for line in first for leaf in _leaves((line["id"],), line["variables"]))


def comparison_table(folder: Path) -> Table:
    columns = ("Programs/s", "Ours is faster by", "Answers agree", "Prompt", "Cached", "Output")
    table = Table("Workload", "System", *columns, "Notes", box=box.MARKDOWN)
    cells = load_cells(folder)
    groups: dict[str, list[Cell]] = {}
    for cell in cells:
        shared = {
            k: v for k, v in cell.result["config"].items() if k not in ("system", "frontend", "out", "resume")
        }
        groups.setdefault(json.dumps(shared, sort_keys=True), []).append(cell)
    for group in groups.values():
        shown = [cell for cell in group if not cell.result.get("is_companion")]
        for cell in shown:
            alike = [
                other
                for other in cells
                if other.result["workload"]["name"] == cell.result["workload"]["name"]
            ]
            workload = " ".join([cell.result["workload"]["name"], *_differences(cell, alike, _run_settings)])
            table.add_row(
                *map(Text, [workload, _system_name(cell, shown), *_figures(cell, _reference(cell, group))])
            )
    return table


def load_cells(folder: Path) -> list[Cell]:
    def order(path: Path) -> tuple[int, str]:
        number = path.name.partition("_")[0]
        return int(number) if number.isdecimal() else 0, path.name

    files = ([path / "gap.json", path / "result.json"] for path in sorted(folder.glob("[!.]*/"), key=order))
    found = (next(filter(Path.exists, either), None) for either in files)
    return [Cell(file.parent, json.loads(file.read_text())) for file in found if file]


def speed_up(ours: list[float], theirs: list[float]) -> tuple[float, tuple[float, float] | None]:
    """The geometric mean of the rounds' ratios, and Student's interval for it."""
    logs = [math.log(a / b) for a, b in zip(ours, theirs, strict=False)]
    mean = statistics.fmean(logs)
    if len(logs) < 2:
        return math.exp(mean), None
    margin = student.ppf((1 + CONFIDENCE) / 2, len(logs) - 1) * statistics.stdev(logs) / math.sqrt(len(logs))
    return math.exp(mean), (math.exp(mean - margin), math.exp(mean + margin))


def _reference(cell: Cell, group: list[Cell]) -> Cell | None:
    """Our engine, or else the first system, on the same programs."""
    fingerprint = cell.result["workload"].get("fingerprint")
    same = [one for one in group if one.is_measured and one.result["workload"]["fingerprint"] == fingerprint]
    return min(same, key=lambda one: one.result["system"]["name"] != "sglang", default=None)


def _figures(cell: Cell, reference: Cell | None) -> list[str]:
    result = cell.result
    if not cell.is_measured:
        reason = result.get("reason") or next(
            (line["error"] for line in cell.lines() if line["error"]), "no program ended"
        )
        is_gap = result["status"] == "unsupported" or reason.startswith("Unsupported")
        return [
            *[""] * 6,
            f"{'unsupported' if is_gap else 'failed'}: {reason.removeprefix('Unsupported: ')[:200]}",
        ]
    notes, ratio, agreement = list(_own_notes(cell)), "", ""
    if reference is not None and reference is not cell:
        factor, interval = speed_up(_speeds(reference), _speeds(cell))
        ratio = f"{factor:.2f}x" + (
            f" ({interval[0]:.2f} to {interval[1]:.2f})" if interval else " (one round)"
        )
        agreement, doubts = _agreement(cell, reference)
        notes += [*doubts, *_inequalities(cell, reference)]
    tokens = (result["counts"][f"{kind}_tokens"] for kind in ("prompt", "cached", "output"))
    shown = ["n/a" if count is None else f"{count:,.0f}" for count in tokens]
    return [f"{result['metrics']['programs_per_s']:.3g}", ratio, agreement, *shown, "; ".join(notes)]


def _speeds(cell: Cell) -> list[float]:
    """Under arrivals the rate is given, and it is latency that differs."""
    repeats = cell.result["repeats"]
    rounds = [one["metrics"] for one in [one for one in repeats if one["complete"]] or repeats]
    by_latency = cell.result["config"]["mode"] == "arrivals"
    return [
        1 / m["latency_s"]["mean"] if by_latency else m["programs_per_s"]
        for m in rounds
        if m["programs_per_s"]
    ]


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


def _inequalities(cell: Cell, reference: Cell) -> Iterator[str]:
    ours, theirs = reference.result, cell.result
    if ours["system"]["name"] != "sglang":
        yield f"against {ours['system']['label']}"
    for kind in ("prompt", "output"):
        a, b = (one["counts"][f"{kind}_tokens"] for one in (ours, theirs))
        if a and b is not None and abs(a - b) > MOST_UNEQUAL_WORK * a:
            yield f"UNEQUAL {kind.upper()} ({b / a - 1:+.0%})"
    for setting in ("dtype", "device"):
        if (value := theirs["system"].get(setting)) != ours["system"].get(setting):
            yield f"{value or f'unknown {setting}'}: ranked apart"
    if ours.get("sweep") != theirs.get("sweep"):
        yield "not in alternating rounds"


def _system_name(cell: Cell, group: list[Cell]) -> str:
    def label(one: Cell) -> str:
        return str(one.result["config"]["system"].get("label") or one.result["config"]["system"]["name"])

    namesakes = [other for other in group if label(other) == label(cell)]
    return " ".join([label(cell), *_differences(cell, namesakes, _system_settings)])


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


def _leaves(path: tuple[Any, ...], value: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if not isinstance(value, dict | list):
        yield path, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _leaves((*path, key), item)
