"""Reads result folders. A damaged or newer file is reported, and the rest are still read."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

NEWEST_FORMAT = 1
PUBLISHED_ANSWERS = "answers.jsonl"
"""What a published cell has in place of programs.jsonl. Only such cells are ever replaced."""
# What every reader relies on, in a measured result of format 1.
REQUIRED = {
    "workload": ("name", "size", "full_size", "data_source", "fingerprint", "is_sampled"),
    "system": ("name", "label"),
    "model": ("path",),
    "environment": ("commit", "hardware"),
    "metrics": ("programs_per_s", "duration_s", "hit_rate", "optimal_hit_rate", "latency_s", "ttft_s"),
    "counts": ("programs", "failed", "prompt_tokens", "cached_tokens", "output_tokens"),
}
CONFIG = ("workload", "system", "model", "frontend", "mode", "rate", "scale", "concurrency", "seed", "device")


@dataclass(frozen=True)
class Cell:
    path: Path
    result: dict[str, Any]
    """Or the note of a gap, which has only `workload`, `config`, `status` and `reason`."""

    @property
    def config(self) -> dict[str, Any]:
        return dict(self.result["config"])

    @property
    def sweep(self) -> str:
        """The name of the folder that it lies in. An experiment's figures and claims go by that."""
        return self.path.resolve().parent.name

    @property
    def metrics(self) -> dict[str, Any]:
        return dict(self.result["metrics"])

    @property
    def workload(self) -> str:
        return str(self.result["workload"]["name"])

    @property
    def system(self) -> str:
        return str(self.config["system"]["name"])

    @property
    def label(self) -> str:
        return str(self.config["system"].get("label") or self.system)

    @property
    def is_measured(self) -> bool:
        return bool(self.result.get("metrics", {}).get("programs_per_s"))

    @property
    def is_simulated(self) -> bool:
        return self.system == "simulated"

    @property
    def rounds(self) -> list[dict[str, Any]]:
        """The metrics of each complete repeat, or failing that of those that were cut short."""
        repeats = [one for one in self.result["repeats"] if one["metrics"]["programs_per_s"]]
        return [one["metrics"] for one in [one for one in repeats if one["complete"]] or repeats]

    @cached_property
    def lines(self) -> list[dict[str, Any]]:
        file = self.path / "programs.jsonl"
        file = file if file.exists() else self.path / PUBLISHED_ANSWERS
        return (
            [json.loads(line) for line in file.read_bytes().splitlines() if line.strip()]
            if file.exists()
            else []
        )

    @property
    def reason(self) -> str | None:
        """Why it is a gap, or else a program's error. A real failure goes before an unsupported call."""
        errors = (line["error"] for line in self.lines if line["error"])
        return self.result.get("reason") or min(errors, key=_is_unsupported, default=None)

    @property
    def is_unsupported(self) -> bool:
        return self.result["status"] == "unsupported" or _is_unsupported(self.reason or "")

    @property
    def failure(self) -> str | None:
        return None if self.is_unsupported else self.reason

    def answers(self) -> dict[tuple[Any, ...], Any]:
        """Of each call, in the first repeat."""
        first = (line for line in self.lines if line["repeat"] == 0 and not line["error"])
        return dict(leaf for line in first for leaf in _leaves((line["id"],), line["variables"]))


def load_cells(folder: Path) -> tuple[list[Cell], list[str]]:
    """Every result at or under the folder, and what is wrong with those that cannot be read."""
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")

    def order(path: Path) -> list[tuple[int, str]]:
        return [(int(n) if (n := part.partition("_")[0]).isdecimal() else 0, part) for part in path.parts]

    files = {file.parent: file for name in ("result.json", "gap.json") for file in folder.rglob(name)}
    cells, problems = [], []
    for path in sorted(files, key=order):
        if not any(part.startswith(".") for part in path.relative_to(folder).parts):
            try:
                cells.append(_read(files[path]))
            except (OSError, ValueError, RecursionError) as error:
                problems.append(f"{files[path]} is left out: {error}")
            except (KeyError, TypeError, AttributeError) as error:
                problems.append(f"{files[path]} is left out: it is damaged ({type(error).__name__}: {error})")
    return cells, problems


def _is_unsupported(error: str) -> bool:
    return error.startswith("Unsupported:")


def _read(file: Path) -> Cell:
    try:
        result = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"it is damaged, and not valid JSON ({error})") from None
    if result["format"] > NEWEST_FORMAT:
        raise ValueError(
            f"it has format {result['format']}, and this version reads up to {NEWEST_FORMAT}; upgrade"
        )
    cell = Cell(file.parent, result)
    sections = {"config": CONFIG} | (REQUIRED if file.name == "result.json" else {})
    for section, names in sections.items():
        if missing := [name for name in names if name not in result[section]]:
            raise ValueError(f"it is damaged, and lacks {section}.{missing[0]}")
    try:
        # Whatever else is broken shows here, and not halfway through a report.
        _ = cell.workload, cell.label, cell.is_unsupported, cell.answers()
        _ = cell.is_measured and [(1 / m["programs_per_s"], 1 / m["latency_s"]["mean"]) for m in cell.rounds]
    except (ValueError, ZeroDivisionError) as error:
        raise ValueError(f"it or its programs.jsonl is damaged ({error})") from None
    return cell


def _leaves(path: tuple[Any, ...], value: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if not isinstance(value, dict | list):
        yield path, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _leaves((*path, key), item)
