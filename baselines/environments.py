"""Builds what a baseline needs on first use, and keeps it in the user's cache folder."""

import fcntl
import hashlib
import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from sglang_repro.baselines.process import Child
from sglang_repro.protocol import BackendError

UV = "uv==0.13.15"
OLDEST_PYTHON = "3.11"
"""The workers load our protocol, which needs it."""


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sglang-repro"


def built(name: str, commands: Sequence[Sequence[str]]) -> Path:
    """A folder in which these commands have run. Other commands get another folder."""
    recipe = hashlib.sha256(repr((sys.version_info[:2], commands)).encode()).hexdigest()[:12]
    folder = cache_folder() / f"{name}-{recipe}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (folder.parent / f".{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Another run may be building it.
        if not (folder / "ready").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            for number, command in enumerate(commands, 1):
                _run_step(f"Building {name}, step {number} of {len(commands)}", command, folder)
            (folder / "ready").touch()
    return folder


def python_steps(*pip_commands: str, newest: tuple[int, int] | None = None) -> list[list[str]]:
    """A virtual environment at `env`, on no Python after `newest`; then each of these given to its pip."""
    pips = [["env/bin/python", "-m", "pip", *shlex.split(command)] for command in pip_commands]
    if newest is None or sys.version_info[:2] <= newest:
        return [["python", "-m", "venv", "env"], *pips]
    # uv only finds or fetches the Python. pip still installs, since the user's mirrors are set up for it.
    tools = python_with("uv", f"install {UV}")
    versions = f">={OLDEST_PYTHON},<{newest[0]}.{newest[1] + 1}"
    return [
        [str(tools.with_name("uv")), "venv", "--no-project", "--python", versions, "env"],
        [str(tools), "-m", "pip", "--python", "env/bin/python", "install", "pip"],
        *pips,
    ]


def python_with(name: str, *pip_commands: str, newest: tuple[int, int] | None = None) -> Path:
    return built(name, python_steps(*pip_commands, newest=newest)) / "env" / "bin" / "python"


def _run_step(title: str, command: Sequence[str], folder: Path) -> None:
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    console.print(f"{title}: {shlex.join(command)[:200]}")
    arguments = [sys.executable if command[0] == "python" else command[0], *command[1:]]
    with Child(arguments, cwd=folder, is_offline=False) as step, console.status("") as status:
        while (code := step.wait(timeout=1)) is None:
            status.update(step.log().strip().rpartition("\n")[2][:100].replace("[", "("))
        if code:
            (folder / "build.log").write_text(step.log(), "utf-8")
            raise BackendError(
                f"{title} failed: {step.last_words()} (all of it is in {folder / 'build.log'})"
            )
