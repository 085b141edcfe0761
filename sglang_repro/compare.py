"""`python -m sglang_repro.compare OLD NEW`: exits with 1 if NEW is worse, and 2 if it cannot tell."""

import argparse
from collections import Counter
from datetime import datetime
from pathlib import Path

from sglang_repro.analysis.gate.times import TIMES
from sglang_repro.analysis.gate.verdict import TOLERANCES, judge, paired
from sglang_repro.analysis.markup.markdown import markdown_table
from sglang_repro.command import run_command
from sglang_repro.harness.sweep.alternating import SIDES, run_revisions, run_servers
from sglang_repro.results.cells import Cell, load_cells
from sglang_repro.results.folder import require_unused

REGRESSION, INCOMPARABLE = 1, 2
TIMED_ROUNDS = 10


def check_names(text: str) -> list[str]:
    if unknown := [name for name in text.split(",") if name not in TOLERANCES]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is no check; choose {', '.join(TOLERANCES)}")
    return text.split(",")


def tolerance(text: str) -> dict[str, float]:
    names, _, amount = text.partition("=")
    if not float(amount) >= 0:
        raise argparse.ArgumentTypeError(f"a tolerance is at least 0, not {amount}")
    return dict.fromkeys(check_names(names), float(amount))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="sglang-repro compare", description=__doc__.partition(": ")[2])
    parser.add_argument("old", help="a folder of results, unless one of the next two options is given")
    parser.add_argument("new")
    parser.add_argument("overrides", nargs="*", help="for the runs, as in workload=mmlu")
    live = parser.add_mutually_exclusive_group().add_argument
    live("--revisions", action="store_true", help="run two git revisions in alternating rounds")
    live("--servers", action="store_true", help="run two servers so, given by their base URLs")
    add = parser.add_argument
    add("--rounds", type=int, help=f"{TIMED_ROUNDS} by default, or 1 if nothing is timed")
    listed = {"type": check_names, "action": "extend", "default": [], "metavar": "CHECK,..."}
    add("--only", **listed, help=f"of {', '.join(TOLERANCES)}")  # type: ignore[arg-type]
    add("--skip", **listed)  # type: ignore[arg-type]
    add("--tolerance", type=tolerance, action="append", default=[], metavar="CHECK=AMOUNT")
    add("--least-slowdown", type=float, metavar="SHARE", help="the tolerance of every check of time")
    add(
        "--out", type=Path, default=Path(f"runs/compare_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}"), metavar="DIR"
    )
    add("--markdown", type=Path, metavar="FILE", help="add the summary to this file too")
    options = parser.parse_intermixed_args()
    if options.overrides and not (options.revisions or options.servers):
        parser.error("overrides go with --revisions or --servers")
    if (options.rounds is not None and options.rounds < 1) or not (options.least_slowdown or 0) >= 0:
        parser.error("--rounds must be at least 1, and --least-slowdown at least 0")
    return options


def chosen_checks(options: argparse.Namespace) -> dict[str, float]:
    """The checks to make, each with its tolerance."""
    tolerances = dict(TOLERANCES)
    if options.least_slowdown is not None:
        tolerances |= dict.fromkeys(TIMES, options.least_slowdown)
    for given in options.tolerance:
        tolerances |= given
    return {name: tolerances[name] for name in options.only or tolerances if name not in options.skip}


def all_cells(folder: Path) -> list[Cell]:
    """A gate that passed over a damaged file would pass whatever that file held."""
    cells, problems = load_cells(folder)
    if problems or not cells:
        raise ValueError(problems[0] if problems else f"there is nothing to compare: {folder} has no results")
    return cells


def main() -> None:
    options = parse_arguments()
    sides, tolerances = [options.old, options.new], chosen_checks(options)
    is_simulated = {"system=simulated", "+experiment=gate"} & set(options.overrides)
    is_timed = tolerances.keys() & TIMES and not is_simulated
    if options.revisions or options.servers:
        require_unused(options.out)
        (run_servers if options.servers else run_revisions)(
            sides, options.overrides, options.rounds or (TIMED_ROUNDS if is_timed else 1), options.out
        )
    if options.servers:
        cells = all_cells(options.out)  # The servers vary slowest in that sweep.
        half = len(cells) // 2
        pairs = zip(cells[:half], cells[half:], strict=True)
        checks = judge([([old], [new]) for old, new in pairs], tolerances)
    else:
        folders = [options.out / side for side in SIDES] if options.revisions else map(Path, sides)
        checks = judge(paired(*map(all_cells, folders)), tolerances, alternated=options.revisions)

    outcomes, rows = Counter(check.row.outcome for check in checks), [check.columns for check in checks]
    worse, unjudged = outcomes["WORSE"], outcomes["not judged"]
    title = f"{worse} of {len(checks)} checks are worse" if worse else "No regression"
    title += f"; {unjudged} of {len(checks)} could not be judged" * bool(unjudged)
    summary = f"### {title}\n\n{markdown_table(rows)}"
    print(summary, end="")
    if options.markdown:
        with options.markdown.open("a", encoding="utf-8") as file:
            file.write(summary)
    if worse:
        raise SystemExit(REGRESSION)


if __name__ == "__main__":
    run_command(main, bad_input_status=INCOMPARABLE)
