"""Reads result folders. A damaged or newer file is reported, and the rest are still read."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeVar, get_type_hints, is_typeddict

from sglang_repro.results.migrations import migrated, migrated_line, system_flag
from sglang_repro.results.record import Answer, Figures, Metrics, Result, Settings
from sglang_repro.results.secrets import without_secrets

T = TypeVar("T")
Key = TypeVar("Key")
PUBLISHED_ANSWERS = "answers.jsonl"
"""What a published cell has in place of programs.jsonl. Only such cells are ever replaced."""
LIMITED = ("seconds", "ttft", "tpot")
NOTHING_ENDED = "no program ended in the time allowed"
# What every reader relies on, in the parts of a result whose keys are not typed.
RELIED_ON = {"system": ("name", "label"), "model": ("path",), "environment": ("commit", "hardware")}
CONFIG = ("workload", "system", "model", "frontend", "mode", "rate", "scale", "concurrency", "seed", "device")


@dataclass(frozen=True)
class Cell:
    path: Path
    result: Result
    seeds: int = 1
    """If above 1, it pools the results of so many seeds, and has a round for each."""
    seed_matters: bool = False

    @property
    def config(self) -> Settings:
        return self.result["config"]

    @property
    def sweep(self) -> str:
        """The name of the folder that it lies in. An experiment's figures and claims go by that."""
        return without_secrets(self.path.resolve().parent.name)

    @property
    def metrics(self) -> Metrics:
        return self.result["metrics"]

    @property
    def workload(self) -> str:
        return self.result["workload"]["name"]

    @property
    def system(self) -> str:
        """The name of its preset."""
        return str(self.config["system"]["name"])

    @property
    def label(self) -> str:
        return str(self.config["system"].get("label") or self.system)

    @property
    def is_measured(self) -> bool:
        return "metrics" in self.result and bool(self.metrics["programs_per_s"])

    @property
    def is_own_engine(self) -> bool:
        """It ran on this project's engine, real or simulated, under whatever name."""
        return system_flag(self.result, "is_own_engine")

    @property
    def is_simulated(self) -> bool:
        return system_flag(self.result, "is_simulated")

    @property
    def simulated_hardware(self) -> str | None:
        system: Settings = self.config["system"] | self.result.get("system", {})
        return system.get("hardware")

    @property
    def rounds(self) -> dict[int, Metrics]:
        """The metrics of each complete repeat, or failing that of those that were cut short.

        They are under their numbers, since only rounds of one number ran side by side.
        """
        ran = {n: one for n, one in enumerate(self.result["repeats"]) if one["metrics"]["programs_per_s"]}
        complete = {n: one for n, one in ran.items() if one["complete"]}
        return {n: one["metrics"] for n, one in (complete or ran).items()}

    @property
    def judged_by(self) -> Literal["throughput", "mean latency", "capacity"]:
        """Where programs arrive at given times, any system that keeps up has the same throughput."""
        if self.config["mode"] == "search":
            return "capacity"
        return "mean latency" if self.is_paced else "throughput"

    @property
    def is_paced(self) -> bool:
        return self.config["mode"] == "arrivals" or bool(self.config["workload"].get("timed"))

    @property
    def is_looped(self) -> bool:
        """It was held to a target at some rate, for as many programs as that took."""
        target = self.config.get("target") or {}
        return self.config["mode"] in ("arrivals", "search") and any(map(target.get, LIMITED))

    @property
    def has_steps(self) -> bool:
        """Whether its workload was in fact looped. An older result under a target had one pass."""
        return "steps" in self.result["repeats"][0]

    @property
    def speeds(self) -> dict[int, float]:
        """By round: the throughput, the capacity (which may be 0), or 1 / the mean latency."""
        if self.judged_by == "mean latency":
            return {n: 1 / known(one["latency_s"]["mean"]) for n, one in self.rounds.items()}
        return self.by_round("capacity" if self.judged_by == "capacity" else "programs_per_s")

    def by_round(self, name: str) -> dict[int, float]:
        """A metric or a count, such as latency_s.p95, in each of the rounds that report it."""
        rounds = {n: figures_of(self.result["repeats"][n]) for n in self.rounds}
        return {n: one[name] for n, one in rounds.items() if one.get(name) is not None}

    @cached_property
    def lines(self) -> list[Answer]:
        file = self.path / "programs.jsonl"
        file = file if file.exists() else self.path / PUBLISHED_ANSWERS
        lines = file.read_bytes().splitlines() if file.exists() else []
        return [migrated_line(json.loads(line)) for line in lines if line.strip()]

    @property
    def reason(self) -> str | None:
        """Why it is a gap, or else a program's error. A real failure goes before an unsupported call."""
        failures = (line["error"] for line in self.lines if line.get("error_kind") != "unsupported")
        refusals = (line["error"].partition(": ")[2] for line in self.lines if line["error"])
        reasons = filter(None, [self.result.get("reason"), *failures, *refusals])
        return next(reasons, None if self.is_measured else NOTHING_ENDED)

    @property
    def is_unsupported(self) -> bool:
        if self.result.get("reason"):
            return self.result["status"] == "unsupported"
        return all_unsupported(self.lines)

    @property
    def failure(self) -> str | None:
        return None if self.is_unsupported else self.reason

    def settings_but(self, *ignored: str) -> tuple[Path, str]:
        """Equal for the cells of one sweep that differ only in these settings, and in those under them."""
        under = tuple(f"{name}." for name in ignored)
        kept = {name: value for name, value in flattened(self.config) if not f"{name}.".startswith(under)}
        return self.path.parent, json.dumps(kept, sort_keys=True)

    def figure(self, name: str) -> float | None:
        """A metric or a count by the name that a user gave, such as latency_s.p95."""
        value = figures_of(self.result).get(name)
        return value if isinstance(value, int | float) else None

    def tally(self, count: str) -> list[int]:
        """A count in each repeat that reports it. The median would hide a fault in one of them."""
        counts: list[Mapping[str, Any]] = [repeat["counts"] for repeat in self.result.get("repeats", ())]
        return [one[count] for one in counts if one.get(count) is not None]

    def answers(self, repeat: int = 0) -> dict[tuple[Any, ...], Any]:
        """Each call's answer. A program without a line in this repeat answered as in the first."""
        lines = {line["id"]: line for n in (0, repeat) for line in self.lines if line["repeat"] == n}
        ended = (line for line in lines.values() if not line["error"])
        return dict(leaf for line in ended for leaf in _leaves((line["id"],), line["variables"]))


def known(figure: float | None) -> float:
    """Raises ValueError if the system did not report the figure."""
    if figure is None:
        raise ValueError("a result lacks a figure that is needed, since its system did not report it")
    return figure


def precision_of(result: Result) -> str | None:
    system = result["system"]
    quantization = system.get("quantization", "none")
    return system.get("dtype") if quantization == "none" else f"{quantization} with {system['dtype']}"


def quality_of(result: Result) -> str | None:
    quality = result.get("quality")
    return quality and "KL {kl_divergence:.2g} from float32, top-1 {top1_agreement:.1%}".format(**quality)


def simulation_error_of(result: Result) -> str:
    """A clause to follow the word "simulated". It is empty if the result has no error stored."""
    if "simulation_error" not in (system := result["system"]):
        return ""
    if not (error := system["simulation_error"]):
        return ", never checked against this hardware"
    return ", median error {tpot:.0%} a token and {ttft:.0%} to the first".format(**error)


def tokens_of(result: Result) -> dict[str, int | None]:
    n = result["counts"]
    return {"prompt": n["prompt_tokens"], "cached": n["cached_tokens"], "output": n["output_tokens"]}


def figures_of(part: Figures) -> dict[str, Any]:
    """The metrics and counts of a result or of a repeat, under names such as latency_s.p95."""
    return dict(flattened({**part["metrics"], **part["counts"]}))


def flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def grouped(items: Iterable[T], key: Callable[[T], Key]) -> dict[Key, list[T]]:
    """Unlike `itertools.groupby`, it also joins items that are not neighbours."""
    groups: dict[Key, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def all_unsupported(lines: Iterable[Answer]) -> bool:
    """Whether programs failed, and only by asking for what their system cannot do."""
    return {line["error_kind"] for line in lines if line["error"]} == {"unsupported"}


def load_cells(folder: Path) -> tuple[list[Cell], list[str]]:
    """Every result at or under the folder, and what is wrong with those that cannot be read."""
    if not (folder := folder.expanduser()).is_dir():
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


def _read(file: Path) -> Cell:
    try:
        result = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"it is damaged, and not valid JSON ({error})") from None
    cell = Cell(file.parent, migrated(result))
    _require_keys(cell.config, CONFIG, "config.")
    if file.name == "result.json":
        _require_keys(result, Result.__required_keys__)
        for part, kind in get_type_hints(Result).items():
            names = kind.__required_keys__ if is_typeddict(kind) else RELIED_ON.get(part, ())
            if part in result:
                _require_keys(result[part], names, f"{part}.")
    try:
        # Whatever else is broken shows here, and not halfway through a report.
        _ = cell.workload, cell.label, cell.reason, cell.is_unsupported
        _ = [cell.answers(repeat) for repeat in {line["repeat"] for line in cell.lines}]
        _ = cell.is_measured and cell.speeds
    except (ValueError, ZeroDivisionError) as error:
        raise ValueError(f"it or its programs.jsonl is damaged ({error})") from None
    return cell


def _require_keys(record: Any, names: Iterable[str], place: str = "") -> None:
    if missing := [name for name in names if name not in record]:
        raise ValueError(f"it is damaged, and lacks {place}{min(missing)}")


def _leaves(path: tuple[Any, ...], value: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if not isinstance(value, dict | list):
        yield path, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _leaves((*path, key), item)
