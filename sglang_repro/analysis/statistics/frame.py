"""Results as a tidy table."""

import os
import warnings
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import pandas as pd

from sglang_repro.analysis.markup.markdown import printable
from sglang_repro.results.cells import Cell, figures_of, flattened, load_cells


def load_results(folder: str | os.PathLike[str]) -> pd.DataFrame:
    """A row for each repeat of each result under the folder. One that cannot be read is a warning.

    A companion, which ran only the programs that a slow system ran, has a `system` of its own.
    """
    cells, problems = load_cells(Path(folder))
    for problem in problems:
        warnings.warn(problem, stacklevel=2)
    return tidy(cells)


def tidy(cells: Sequence[Cell]) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "sweep": cell.sweep,
            "cell": cell.path.name,
            "workload": cell.workload,
            "system": cell.label + f" (first {size})" * is_companion,
            "is_companion": is_companion,
            "size": size,
            "is_simulated": cell.is_simulated,
            "status": cell.result["status"],
            "commit": cell.result["environment"]["commit"],
            "repeat": number,
            "complete": repeat["complete"],
            **figures_of(repeat),
            **dict(flattened({key: repeat.get(key, {}) for key in ("by_turn", "by_tenant")})),
            **dict(flattened(cell.config, "config.")),
        }
        for cell in cells
        for size in [cell.result["workload"].get("size")]
        for is_companion in [cell.result.get("is_companion", False)]
        for number, repeat in enumerate(cell.result.get("repeats", ()))
    )


def column_named(frame: pd.DataFrame, name: str) -> str:
    """A setting's may be given without `config.`, as on the command line."""
    for column in (name, f"config.{name}"):
        if column in frame:
            return column
    near = get_close_matches(name, [column.removeprefix("config.") for column in frame])
    raise ValueError(f"the results have no column {name!r}" + f"; there are {', '.join(near)}" * bool(near))


def as_csv(frame: pd.DataFrame) -> str:
    """A spreadsheet would run a label that starts like a formula."""

    def as_text(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)

    return str(frame.map(as_text).to_csv(index=False, float_format="%.6g"))
