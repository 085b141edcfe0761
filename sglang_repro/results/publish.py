"""Copies results for others to see: without the data's text, and without this machine's paths."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from sglang_repro.results.cells import PUBLISHED_ANSWERS, Cell, flattened
from sglang_repro.results.record import NO_TENANT, OTHER_TENANTS, Answer, Counts, Metrics

FILES = ("result.json", "gap.json", PUBLISHED_ANSWERS)
REQUIRED = {"metrics": Metrics.__required_keys__, "counts": Counts.__required_keys__}


def publish(cells: Sequence[Cell], target: Path) -> None:
    """A run replaces its own earlier copy, and no other. Answers become hashes, which can still agree."""
    for sweep in {cell.sweep for cell in cells}:
        if any(cell.path.resolve().is_relative_to((target / sweep).resolve()) for cell in cells):
            raise ValueError(f"{target} holds these very results; publish them to another folder")
    by_folder = {target / cell.sweep / cell.path.resolve().name: cell for cell in cells}
    if len(by_folder) < len(cells):
        raise ValueError("two sweeps have the same name; publish each to a folder of its own")
    for folder, cell in by_folder.items():
        _require_replaceable(folder, cell)
    sources = {folder.parent: cell.path.resolve().parent for folder, cell in by_folder.items()}
    for copies, source in sources.items():
        for folder in copies.glob("*"):  # A sweep that was run anew may have fewer cells.
            old = _published(folder)
            if old and _is_of_sweep(old) and _came_from(old, source) and not (source / folder.name).exists():
                _remove(folder)
    for folder, cell in by_folder.items():
        _remove(folder)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / PUBLISHED_ANSWERS).write_text("".join(map(_line, _answers(cell))))
        (folder / ("result.json" if "metrics" in cell.result else "gap.json")).write_text(_line(_copy(cell)))


def _require_replaceable(folder: Path, cell: Cell) -> None:
    if old := _published(folder):
        is_equal = {**old, "published_from": ""} == {**_copy(cell), "published_from": ""}
        if not is_equal and not _came_from(old, cell.path.resolve().parent):
            raise ValueError(f"{folder} was published from another run; rename this one, or delete that")
    elif taken := [name for name in (*FILES, "programs.jsonl") if os.path.lexists(folder / name)]:
        raise ValueError(f"{folder / taken[0]} is not a published result; move it out of the way")


def _published(folder: Path) -> dict[str, Any] | None:
    """The copy that the folder holds, if it holds one."""
    files = [folder / name for name in (*FILES, "programs.jsonl") if os.path.lexists(folder / name)]
    with suppress(OSError, ValueError, LookupError, TypeError):
        record, answers = files
        result: dict[str, Any] = json.loads(record.read_bytes())
        return result if answers.name == PUBLISHED_ANSWERS and result["config"]["out"] == "" else None
    return None


def _is_of_sweep(result: dict[str, Any]) -> bool:
    return "sweep" in result or "metrics" not in result


def _came_from(old: dict[str, Any], source: Path) -> bool:
    """An earlier version noted no source. There a sweep goes by its name."""
    return bool(
        old["published_from"] == _hashed(str(source)) if "published_from" in old else _is_of_sweep(old)
    )


def _remove(folder: Path) -> None:
    for name in FILES:
        (folder / name).unlink(missing_ok=True)
    with suppress(OSError):  # It stays if a user has put anything there.
        folder.rmdir()


def _copy(cell: Cell) -> dict[str, Any]:
    result: dict[str, Any] = _mapped(partial(_without_paths, _own_paths(cell)), cell.result)
    result["config"]["out"], result["published_from"] = "", _hashed(str(cell.path.resolve().parent))
    result.pop("modules", None)
    for repeat in result.get("repeats", ()):  # Their medians stay.
        repeat.pop("by_turn", None)
        repeat.pop("by_tenant", None)
        _abridge(repeat, result)
    for figures in (result, result.get("warm", {})):
        if tenants := figures.get("by_tenant"):  # A name, or the hash of one, would tell who they are.
            figures["by_tenant"] = {
                name if name in (NO_TENANT, OTHER_TENANTS) else f"tenant-{number}": tenants[name]
                for number, name in enumerate(sorted(tenants, key=lambda name: name.startswith("(")), 1)
            }
    return result


def _abridge(repeat: dict[str, Any], result: dict[str, Any]) -> None:
    """Drops a repeat's optional figures that equal the result's own, as most counts do."""
    if all(repeat[part].keys() == result[part].keys() for part in REQUIRED):
        for part, kept in REQUIRED.items():
            own = repeat[part].items()
            repeat[part] = {name: value for name, value in own if name in kept or value != result[part][name]}
        repeat["is_abridged"] = True


def _answers(cell: Cell) -> list[Answer]:
    # Made-up answers matter only to the gate, and at the paper's scale they would fill megabytes.
    has_answers = not (cell.is_simulated and cell.config["scale"] == "paper")
    answers = [_without_text(line) for line in cell.lines if has_answers]
    first = {one["id"]: one for one in answers if one["repeat"] == 0}
    return [one for one in answers if one["repeat"] == 0 or {**one, "repeat": 0} != first.get(one["id"])]


def _line(record: object) -> str:
    return json.dumps(record, separators=(",", ":")) + "\n"


def _without_text(line: Answer) -> Answer:
    error = line["error"] and line["error"].partition(":")[0] + ": its text is not published"
    variables = _mapped(_hashed, line["variables"])
    answer = Answer(id=line["id"], repeat=line["repeat"], variables=variables, error=error)
    return {**answer, "error_kind": line["error_kind"]} if error else answer


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _mapped(change, item) for name, item in value.items()}
    return [_mapped(change, item) for item in value] if isinstance(value, list) else change(value)


def _hashed(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]


def _own_paths(cell: Cell) -> list[str]:
    """The settings that name a user's files. They may be relative or have spaces, which no pattern finds."""
    settings = dict(flattened(cell.config))
    named = map(settings.get, ["workload.path", "data.dir", *cell.result.get("inputs", ())])
    paths = [str(one) for value in named for one in (value if isinstance(value, list) else [value])]
    return sorted({path for path in paths if "/" in path.rstrip("/")}, key=len, reverse=True)


def _without_paths(own: list[str], value: Any) -> Any:
    if not isinstance(value, str):
        return float(f"{value:.6g}") if isinstance(value, float) else value
    for path in own:
        value = value.replace(path, re.sub(r".*/(?=.)", "…/", path))
    return re.sub(r"(?<![\w.:/…])~?(?:/[\w.@+-]+)+/", "…/", value)
