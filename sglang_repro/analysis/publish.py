"""Copies results for others to see: without the data's text, and without this machine's paths."""

import hashlib
import json
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sglang_repro.analysis.cells import PUBLISHED_ANSWERS, Cell


def publish(cells: Sequence[Cell], target: Path) -> None:
    """Each sweep replaces its namesake. Answers become hashes, so agreement can still be counted."""
    for sweep in {cell.sweep for cell in cells}:
        if any(cell.path.resolve().is_relative_to((target / sweep).resolve()) for cell in cells):
            raise ValueError(f"{target} holds these very results; publish them to another folder")
    if len({(cell.sweep, cell.path.name) for cell in cells}) < len(cells):
        raise ValueError("two sweeps have the same name; publish one run at a time")
    for sweep in {cell.sweep for cell in cells}:
        for old in (target / sweep).glob(f"*/{PUBLISHED_ANSWERS}"):
            shutil.rmtree(old.parent)
    for cell in cells:
        folder = target / cell.sweep / cell.path.name
        folder.mkdir(parents=True)
        result = _without_paths(cell.result | {"config": cell.config | {"out": ""}})
        name = "result.json" if "metrics" in result else "gap.json"
        (folder / name).write_text(json.dumps(result, separators=(",", ":")) + "\n")
        # Made-up answers matter only to the gate, and at the paper's scale they would fill megabytes.
        has_answers = not (cell.is_simulated and cell.config["scale"] == "paper")
        lines = [
            {
                "id": line["id"],
                "repeat": 0,
                "variables": _hashed(line["variables"]),
                "error": line["error"] and line["error"].partition(":")[0] + ": its text is not published",
            }
            for line in cell.lines
            if line["repeat"] == 0 and has_answers
        ]
        (folder / PUBLISHED_ANSWERS).write_text(
            "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
        )


def _hashed(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _hashed(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_hashed, value))
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]


def _without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_paths(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_paths, value))
    if isinstance(value, float):
        return float(f"{value:.6g}")
    return re.sub(r"(?<![\w.:/])~?(?:/[\w.@+-]+)+/", "…/", value) if isinstance(value, str) else value
