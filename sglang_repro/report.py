"""`python -m sglang_repro.report DIR`: figures, tables and one page from result files, into DIR/report."""

import argparse
import sys
from pathlib import Path

from sglang_repro.command import run_command


def main() -> None:
    parser = argparse.ArgumentParser(prog="sglang-repro report", description=__doc__.partition(": ")[2])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--metric", default="programs_per_s", help="the one to plot across commits")
    parser.add_argument(
        "--publish",
        type=Path,
        metavar="DIR",
        help="copy the results there without their text, and report on that",
    )
    options = parser.parse_args()

    from sglang_repro.analysis.report import write_report
    from sglang_repro.results.cells import load_cells  # These are slow to import.
    from sglang_repro.results.publish import publish

    folder = options.folder.expanduser()
    cells, problems = load_cells(folder)
    if not cells:
        raise ValueError(problems[0] if problems else f"{folder} has no results")
    if options.publish:
        publish(cells, folder := options.publish.expanduser())
        cells = load_cells(folder)[0]
    for warning in write_report(cells, problems, folder / "report", options.metric):
        print(f"warning: {warning}", file=sys.stderr)
    print(f"Report: {folder / 'report' / 'index.html'}")


if __name__ == "__main__":
    run_command(main)
