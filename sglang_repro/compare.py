"""`python -m sglang_repro.compare OLD NEW`: exits with 1 if NEW is worse, and 2 if it cannot tell."""

import argparse
from datetime import datetime
from pathlib import Path

from sglang_repro.analysis.gate import LEAST_ROUNDS, judge, paired
from sglang_repro.analysis.markdown import markdown_table
from sglang_repro.command import run_command
from sglang_repro.harness.rounds import SIDES, run_revisions, run_servers
from sglang_repro.results.cells import Cell, load_cells
from sglang_repro.results.folder import require_unused

REGRESSION, INCOMPARABLE = 1, 2


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="sglang-repro compare", description=__doc__.partition(": ")[2])
    parser.add_argument("old", help="a folder of results, unless one of the next two options is given")
    parser.add_argument("new")
    parser.add_argument("overrides", nargs="*", help="for the runs, as in workload=mmlu")
    live = parser.add_mutually_exclusive_group().add_argument
    live("--revisions", action="store_true", help="run two git revisions in alternating rounds")
    live("--servers", action="store_true", help="run two servers so, given by their base URLs")
    add = parser.add_argument
    add("--rounds", type=int, default=10)
    add("--least-slowdown", type=float, default=0.1, metavar="SHARE", help="that fails; 0.1 by default")
    add(
        "--out", type=Path, default=Path(f"runs/compare_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}"), metavar="DIR"
    )
    add("--markdown", type=Path, metavar="FILE", help="add the summary to this file too")
    options = parser.parse_intermixed_args()
    if options.overrides and not (options.revisions or options.servers):
        parser.error("overrides go with --revisions or --servers")
    if options.rounds < LEAST_ROUNDS or not options.least_slowdown >= 0:
        parser.error(f"--rounds must be at least {LEAST_ROUNDS}, and --least-slowdown at least 0")
    return options


def whole(folder: Path) -> list[Cell]:
    """A gate that passed over a damaged file would pass whatever that file held."""
    cells, problems = load_cells(folder.expanduser())
    if problems or not cells:
        raise ValueError(problems[0] if problems else f"there is nothing to compare: {folder} has no results")
    return cells


def main() -> None:
    options = parse_arguments()
    sides = [options.old, options.new]
    if options.revisions or options.servers:
        require_unused(options.out)
        (run_servers if options.servers else run_revisions)(
            sides, options.overrides, options.rounds, options.out
        )
    if options.servers:
        cells = whole(options.out)  # The servers vary slowest in that sweep.
        half = len(cells) // 2
        checks = judge(
            [([old], [new]) for old, new in zip(cells[:half], cells[half:], strict=True)],
            options.least_slowdown,
        )
    else:
        folders = [options.out / side for side in SIDES] if options.revisions else map(Path, sides)
        checks = judge(paired(*map(whole, folders)), options.least_slowdown, alternated=options.revisions)

    worse = sum(check.is_regression for check in checks)
    rows = [{name.title(): value for name, value in check._asdict().items()} for check in checks]
    title = f"{worse} of {len(checks)} checks are worse" if worse else "No regression"
    summary = f"### {title}\n\n{markdown_table(rows)}"
    print(summary, end="")
    if options.markdown:
        with options.markdown.open("a", encoding="utf-8") as file:
            file.write(summary)
    if worse:
        raise SystemExit(REGRESSION)


if __name__ == "__main__":
    run_command(main, bad_input_status=INCOMPARABLE)
