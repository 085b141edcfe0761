"""Results as a tidy table."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from sglang_repro.analysis.markdown import printable
from sglang_repro.results.cells import Cell, flattened, load_cells


def load_results(folder: str | os.PathLike[str]) -> pd.DataFrame:
    """A row for each repeat of each result under the folder. One that cannot be read is a warning."""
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
            "system": cell.label,
            "is_simulated": cell.is_simulated,
            "status": cell.result["status"],
            "commit": cell.result["environment"]["commit"],
            "repeat": number,
            "complete": repeat["complete"],
            **dict(flattened({**repeat["metrics"], **repeat["counts"]})),
            **dict(flattened(cell.config, "config.")),
        }
        for cell in cells
        for number, repeat in enumerate(cell.result.get("repeats", ()))
    )


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    """A spreadsheet would run a label that starts like a formula."""

    def as_text(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)

    frame.map(as_text).to_csv(path, index=False, float_format="%.6g")
