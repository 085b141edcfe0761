"""Runs two git revisions, or two servers, in alternating rounds."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from sglang_repro.harness.systems.environment import git

RUN = [sys.executable, "-m", "sglang_repro.run"]
SIDES = ("old", "new")


def run_servers(urls: Sequence[str], overrides: Sequence[str], rounds: int, out: Path) -> None:
    listed = ",".join(map(json.dumps, urls))
    own = ["system=openai", f"system.base_url={listed}", f"repeats={rounds}", f"out={json.dumps(str(out))}"]
    for line in _run([*RUN, "-m", *own, *overrides], Path.cwd(), out).splitlines():
        if line.startswith("warning: "):
            print(line, file=sys.stderr)


def run_revisions(revisions: Sequence[str], overrides: Sequence[str], rounds: int, out: Path) -> None:
    """Each runs in a checkout of its own, from the place in it that matches the current folder.

    A revision of this project runs on its own engine. One of any other project runs on the installed one.
    """
    root, inner = Path(git("rev-parse", "--show-toplevel")), git("rev-parse", "--show-prefix")
    commits = [git("rev-parse", "--verify", "--end-of-options", f"{one}^{{commit}}") for one in revisions]
    with tempfile.TemporaryDirectory() as scratch:
        checkouts = [Path(scratch, side) for side in SIDES]
        for commit, checkout in zip(commits, checkouts, strict=True):
            git("clone", "--quiet", "--shared", "--no-checkout", str(root), str(checkout))
            git("-C", str(checkout), "checkout", "--quiet", "--detach", commit)
        for number in range(rounds):
            # Each goes first in turn, so that a steady drift favours neither.
            for checkout in checkouts[:: -1 if number % 2 else 1]:
                is_ours = (checkout / "sglang_repro" / "run.py").exists()
                command = [str(checkout / "scripts" / "run")] if is_ours else RUN
                folder = out.resolve() / checkout.name / str(number)
                print(f"{checkout.name}, round {number + 1} of {rounds}", file=sys.stderr)
                own = ["repeats=1", f"out={json.dumps(str(folder))}"]
                _run([*command, "-m", *overrides, *own], checkout / inner, folder)


def _run(command: list[str], cwd: Path, out: Path) -> str:
    """Returns its stderr. A failed run that left results is no error here, since the gate judges those."""
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if done.returncode and not any(out.glob("*/*.json")):
        raise ValueError(f"a run failed: {(done.stderr.strip().splitlines() or ['it said nothing'])[-1]}")
    return done.stderr
