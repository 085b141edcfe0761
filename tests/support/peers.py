"""Other projects' packages, each in an environment of its own that is kept in the user's cache folder."""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

QUIET = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def peer_python(name, *installs):
    """Each install is the arguments of one `pip install`."""
    recipe = hashlib.sha256(repr((sys.version, installs)).encode()).hexdigest()[:12]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "sglang-repro" / "clients" / f"{name}-{recipe}"
    python, ready = folder / "bin" / "python", folder / "ready"
    if not ready.exists():
        venv.create(folder, clear=True, with_pip=True)
        for arguments in installs:
            subprocess.run([python, "-m", "pip", "install", "--quiet", *arguments.split()], check=True)
        ready.touch()
    return python


def run_peer(python, *arguments, cwd):
    command = [python, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | QUIET, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout
