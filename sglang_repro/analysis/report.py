"""Writes a report's files."""

from pathlib import Path

from matplotlib.figure import Figure

from sglang_repro.analysis.claims import CLAIMS, claim_rows
from sglang_repro.analysis.comparison import comparison_rows, load_rows
from sglang_repro.analysis.figures import TITLES, draw, history
from sglang_repro.analysis.frame import tidy, write_csv
from sglang_repro.analysis.markdown import escaped, markdown_table
from sglang_repro.analysis.page import Section, as_png, render_page
from sglang_repro.results.cells import Cell


def write_report(cells: list[Cell], problems: list[str], folder: Path, metric: str) -> list[str]:
    """Returns the warnings, which the page has too."""
    folder.mkdir(exist_ok=True)
    sweeps: dict[str, list[Cell]] = {}
    for cell in sorted(cells, key=lambda cell: [*TITLES, cell.sweep].index(cell.sweep)):
        sweeps.setdefault(cell.sweep, []).append(cell)

    warnings, sections = list(problems), []
    if any(claim.sweep in sweeps for claim in CLAIMS):
        sections.append(Section("The paper's claims", rows=claim_rows(cells)))
    for name, own in sweeps.items():
        measured = [cell for cell in own if cell.is_measured]
        png = _saved(draw(name, measured), folder, name) if measured else None
        sections.append(Section(TITLES.get(name, name), png=png, rows=comparison_rows(own)))
        sections += [Section("The highest load", rows=rows) for rows in [load_rows(own)] if rows]
        warnings += _idle_policies(measured)
    if figure := history([cell for cell in cells if cell.is_measured], metric):
        note = "These did not run in alternating rounds, so timings drift with the machine."
        sections.append(Section(f"{metric} across commits", note, _saved(figure, folder, "history")))

    tables = [f"## {escaped(one.title)}\n\n{markdown_table(one.rows)}" for one in sections if one.rows]
    (folder / "tables.md").write_text("\n".join(tables), encoding="utf-8")
    write_csv(tidy(cells), folder / "results.csv")
    if warnings:
        sections.insert(0, Section("Warnings", rows=[{"Warning": warning} for warning in warnings]))
    (folder / "index.html").write_text(render_page("Results", sections), encoding="utf-8")
    return warnings


def _idle_policies(cells: list[Cell]) -> list[str]:
    if len({str(cell.config["system"].get("eviction", "lru")) for cell in cells}) < 2:
        return []
    return [
        f"{cell.sweep}/{cell.path.name} evicted nothing, so its policy was idle; lower system.kv_tokens"
        for cell in cells
        if cell.result["counts"].get("evicted_tokens") == 0
    ]


def _saved(figure: Figure, folder: Path, name: str) -> bytes:
    """Returns the PNG, for the page."""
    (folder / f"{name}.png").write_bytes(png := as_png(figure))
    figure.savefig(folder / f"{name}.pdf", metadata={"CreationDate": None})
    return png
