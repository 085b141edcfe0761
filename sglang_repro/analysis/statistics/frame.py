"""Results as a tidy table."""

import json
import os
import warnings
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import pandas as pd

from sglang_repro.analysis.markup.markdown import printable
from sglang_repro.results.cells import Cell, figures_of, flattened, load_cells
from sglang_repro.results.record import CallLine


def load_results(folder: str | os.PathLike[str]) -> pd.DataFrame:
    """A row for each repeat of each result under the folder. One that cannot be read is a warning.

    A companion, which ran only the programs that a slow system ran, has a `system` of its own.
    """
    return tidy(cells_under(folder))


def load_calls(folder: str | os.PathLike[str]) -> pd.DataFrame:
    """A row for each call of each result under the folder. `sweep` and `cell` join it to `load_results`."""
    frames = [calls_of(cell).assign(sweep=cell.sweep, cell=cell.path.name) for cell in cells_under(folder)]
    if not (frames := [frame for frame in frames if len(frame)]):
        raise ValueError(f"{folder} has no record of calls; published results and older ones have none")
    return pd.concat(frames, ignore_index=True)


def cells_under(folder: str | os.PathLike[str]) -> list[Cell]:
    cells, problems = load_cells(Path(folder))
    for problem in problems:
        warnings.warn(problem, stacklevel=3)
    return cells


def calls_of(cell: Cell) -> pd.DataFrame:
    """What its system did not report is NaN."""
    file, columns = cell.path / "calls.jsonl", list(CallLine.__annotations__)
    try:
        lines = file.read_bytes().splitlines() if file.exists() else []
        rows = [json.loads(line) for line in lines if line.strip()]
        frame = pd.DataFrame([[row[name] for name in columns] for row in rows], columns=columns)
        numbers = frame.drop(columns="program").apply(pd.to_numeric)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is damaged ({type(error).__name__}: {error})") from None
    ttft, latency = (numbers[name] - numbers["arrival_s"] for name in ("first_token_s", "end_s"))
    return frame[["program"]].join(numbers).assign(ttft_s=ttft, latency_s=latency)


def tidy(cells: Sequence[Cell]) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "sweep": cell.sweep,
            "cell": cell.path.name,
            "workload": cell.workload,
            "system": f"{cell.label} (first {size})" if is_companion else cell.label,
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
