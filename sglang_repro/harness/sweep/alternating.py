"""Runs two git revisions, or two servers, in alternating rounds."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from sglang_repro.harness.systems.environment import git

RUN = [sys.executable, "-m", "sglang_repro.run"]
SIDES = ("old", "new")
_run = partial(subprocess.run, capture_output=True, text=True)


def run_servers(urls: Sequence[str], overrides: Sequence[str], rounds: int, out: Path) -> None:
    listed = ",".join(map(json.dumps, urls))
    own = ["system=openai", f"system.base_url={listed}", f"repeats={rounds}", f"out={json.dumps(str(out))}"]
    done = _run([*RUN, "-m", *own, *overrides])
    _require_files(done, out, "result.json")
    for line in done.stderr.splitlines():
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
                done = _run(
                    [*command, "-m", *overrides, *own], cwd=checkout / inner, env=_env(checkout, root)
                )
                _require_files(done, folder, "result.json" if checkout.name == "old" else "*.json")


def _env(checkout: Path, root: Path) -> dict[str, str]:
    """An editable install, or PYTHONPATH, would have both sides import the working tree's packages."""
    inside = [path for one in sys.path if one and (path := Path(one).resolve()).is_relative_to(root)]
    paths = [*(str(checkout / path.relative_to(root)) for path in inside), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def _require_files(done: subprocess.CompletedProcess[str], out: Path, pattern: str) -> None:
    """A failed run is no error here if it left these, since the gate judges them."""
    if done.returncode and not any(out.rglob(pattern)):
        last = done.stderr.strip().rpartition("\n")[2] or "it said nothing"
        raise ValueError(f"a run failed: {last.removeprefix('error: ')}")
