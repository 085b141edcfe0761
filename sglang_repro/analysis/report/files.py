"""Writes a report's files."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from sglang_repro.analysis.figures.curves import draw_history
from sglang_repro.analysis.figures.latency_by_load import load_figure
from sglang_repro.analysis.figures.selection import draw, draw_attribution
from sglang_repro.analysis.figures.timeline import draw_timeline
from sglang_repro.analysis.markup.html import Section, as_png, render_page
from sglang_repro.analysis.markup.latex import latex_table
from sglang_repro.analysis.markup.markdown import escaped, markdown_table
from sglang_repro.analysis.paper.ablations import ablation_rows
from sglang_repro.analysis.paper.attribution import attribution_rows
from sglang_repro.analysis.paper.claims import claim_rows, other_rows
from sglang_repro.analysis.paper.fidelity import fidelity_rows
from sglang_repro.analysis.statistics.capacity import capacity_rows
from sglang_repro.analysis.statistics.comparison import comparison_rows
from sglang_repro.analysis.statistics.frame import as_csv, calls_of, tidy
from sglang_repro.analysis.statistics.labels import origin, provenance
from sglang_repro.analysis.statistics.slow_calls import call_rows, slowest
from sglang_repro.results.cells import Cell, grouped
from sglang_repro.results.own_files import write_own

SLOWEST = 10
ADDED_IN_TURN = "each part is added to those before it"
DRIFTING = "not in alternating rounds, so timings drift with the machine"


class Part(NamedTuple):
    name: str
    """The stem of its files' names."""
    title: str
    figure: Figure | None
    rows: Sequence[dict[str, str]] = ()
    note: str = ""
    """Where the table's cells come from."""


def write_report(
    cells: list[Cell], problems: list[str], folder: Path, metric: str | None, **columns: str | None
) -> list[str]:
    """`columns` are those of `plot_results`. Returns the warnings, which the page has too."""
    measured = [cell for cell in cells if cell.is_measured]
    parts, warnings = list(_judgements(cells)), problems[:]
    for name, own in grouped(cells, lambda cell: cell.sweep).items():
        parts += [*_of_sweep(name, own, columns), *_of_calls(name, own, warnings)]
        warnings += _idle_policies(own)
    parts.append(Part("history", f"Across commits: {DRIFTING}", draw_history(measured, metric)))

    files: dict[str, bytes] = {}
    sections = [_added(part, files) for part in parts if part.figure or part.rows]
    tables = [
        f"## {escaped(one.title)}\n\n{markdown_table(one.rows, one.text)}" for one in sections if one.rows
    ]
    files |= {"tables.md": "\n".join(tables).encode(), "results.csv": as_csv(tidy(cells)).encode()}
    if warnings:
        sections.insert(0, Section("Warnings", rows=[{"Warning": warning} for warning in warnings]))
    files["index.html"] = render_page("Results", sections).encode()
    write_own(folder, files, was_ours=_holds_a_report(folder))
    return warnings


def _holds_a_report(folder: Path) -> bool:
    """Recognises the report of a version that kept no ledger, by its tables and its page."""
    tables, page = folder / "tables.md", folder / "index.html"
    head = render_page("Results", []).partition("</title>")[0].encode()
    has_tables = tables.is_file() and b"| Workload | System | Programs/s |" in tables.read_bytes()
    return has_tables and (not page.exists() or page.read_bytes().startswith(head))


def _judgements(cells: list[Cell]) -> Iterator[Part]:
    claims = claim_rows(cells)
    measured = [cell for cell in cells if cell.is_measured]
    note = f"Each row names its own set-up. Of all the results: {origin(measured)}"
    if (others := other_rows(cells)) or any(row["Set-up"] for row in claims):
        yield Part("claims", "The paper's claims", None, claims, note)
    yield Part(
        "claims_others", "The claims against other baselines, and under other rules", None, others, note
    )
    title = "Is every part needed (C12)? The factor by which throughput falls without it"
    yield Part("claims_ablations", title, None, ablation_rows(cells), note)
    yield Part("simulator_error", "The simulator's error", None, fidelity_rows(cells), note)


def _of_sweep(name: str, cells: list[Cell], columns: dict[str, str | None]) -> Iterator[Part]:
    measured, note = [cell for cell in cells if cell.is_measured], provenance(cells)
    yield Part(name, name, draw(measured, **columns) if measured else None, comparison_rows(cells), note)
    title = f"{name}: where the gain comes from; {ADDED_IN_TURN}"
    yield Part(f"{name}_parts", title, draw_attribution(measured), attribution_rows(measured), note)
    title = f"{name}: the highest load, in programs a second"
    yield Part(f"{name}_load", title, load_figure(cells), capacity_rows(cells), note)


def _of_calls(name: str, cells: list[Cell], warnings: list[str]) -> Iterator[Part]:
    """A timeline is of the repeat that had the slowest call. A damaged file adds to the warnings."""
    slow = []
    for cell in cells:
        try:
            if len(calls := calls_of(cell)):
                slow.append(slowest(calls, max(2, SLOWEST // len(cells))).assign(cell=cell.path.name))
                repeat = int(slow[-1]["repeat"].iloc[0])
                title = f"{name}/{cell.path.name}: timeline of repeat {repeat}"
                yield Part(f"{name}_{cell.path.name}_timeline", title, draw_timeline(cell, repeat))
        except ValueError as error:
            warnings.append(str(error))
    if slow:
        yield Part(
            f"{name}_calls", f"{name}: the slowest calls", None, call_rows(pd.concat(slow)), provenance(cells)
        )


def _idle_policies(cells: list[Cell]) -> list[str]:
    cells = [cell for cell in cells if cell.is_measured]
    if len({str(cell.config["system"].get("eviction", "lru")) for cell in cells}) < 2:
        return []
    return [
        f"{cell.sweep}/{cell.path.name} evicted nothing, so its policy was idle; lower system.kv_tokens"
        for cell in cells
        if cell.result["counts"].get("evicted_tokens") == 0
    ]


def _added(part: Part, files: dict[str, bytes]) -> Section:
    name, title, figure, rows, note = part
    png = None
    if figure:
        png = as_png(figure)
        figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
        files |= {f"{name}.png": png, f"{name}.pdf": pdf.getvalue()}
    if rows:
        files[f"{name}.tex"] = latex_table(rows, note).encode()
    return Section(title, note, png, rows)
