"""Writes into a folder that may hold a user's files too, and replaces only what it wrote there itself."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

LEDGER = ".sglang-repro.json"
"""The hash of each file as it was written, so one that has been edited since is the user's."""


def write_own(folder: Path, files: Mapping[str, bytes], *, was_ours: bool = False) -> None:
    """Writes all the files or none. `was_ours` lets it replace those of a version without a ledger."""
    ledger = folder / LEDGER
    written = json.loads(ledger.read_bytes()) if ledger.exists() else {}
    digests = {name: _digest(content) for name, content in files.items()}
    for name in files if written or not was_ours else ():
        file = folder / name
        found = _digest(file.read_bytes()) if file.is_file() and not file.is_symlink() else ""
        if os.path.lexists(file) and found not in (written.get(name), digests[name]):
            raise ValueError(f"{file} is not a file that this command wrote; move it out of the way")
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    ledger.write_text(json.dumps(written | digests, indent=0, sort_keys=True) + "\n")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
