"""Writes a run's folder, and tells a sweep that is resumed what an earlier one left there."""

import fcntl
import json
import os
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, Self

from sglang_repro.protocol import BackendError, Unsupported
from sglang_repro.results.record import FORMAT, CallLine, ProgramLine, Result, Settings
from sglang_repro.results.secrets import without_secrets


def require_unused(folder: Path) -> None:
    if _is_used(folder):
        raise ValueError(f"out={folder} exists and is not an empty folder; results are never overwritten")


def require_open_to_sweep(folder: Path, resume: bool) -> None:
    """Hydra's record of a sweep names this project's configs. Any other folder's files are a user's.

    A sweep that was refused for its settings has left only that record, and may be tried again.
    """
    record = folder / "multirun.yaml"
    is_sweep = record.is_file() and b"sglang_repro.configs" in record.read_bytes()
    if resume and not is_sweep and _is_used(folder):
        raise ValueError(f"out={folder} holds no sweep to resume, and is not an empty folder")
    if not (resume or (is_sweep and all(path.is_dir() or path == record for path in folder.rglob("*")))):
        require_unused(folder)


def _is_used(folder: Path) -> bool:
    return folder.exists() and (not folder.is_dir() or any(folder.iterdir()))


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other sweeps out. The kernel drops the lock with its process, so none is ever left behind."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"out={folder} is in use by a sweep that is still running") from None
        yield
    finally:
        os.close(descriptor)


def require_same_cell(folder: Path, config: Settings) -> None:
    """A setting that an earlier version did not have is no difference. A user's own parameter is one."""
    stored, config = _stored(folder), without_secrets(config)
    for key, before in without_secrets(stored.get("config", {})).items():
        now = config.get(key)
        is_users = key == "workload" and stored.get(key, {}).get("name") == "custom"
        if key == "system" and before.get("name") == "openai":
            del before["_target_"]  # Its class has had another name.
        if isinstance(before, dict) and isinstance(now, dict) and not is_users:
            now = {name: now.get(name) for name in before}
        if key not in ("out", "resume") and before != now:
            raise ValueError(
                f"{folder} was measured with another {key}; resume a sweep with its own overrides"
            )


def finished_result(folder: Path) -> dict[str, Any] | None:
    """The stored result, if an earlier sweep measured this cell to its end."""
    return stored if (stored := _stored(folder)).get("status") == "ok" else None


def _stored(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "result.json").read_text()))
    except (OSError, ValueError, TypeError):
        return {}


def set_aside(folder: Path) -> None:
    """Moves what an unfinished cell left to a hidden folder."""
    if _is_used(folder):
        folder.rename(
            next(path for n in count(1) if not (path := folder.with_name(f".{folder.name}.{n}")).exists())
        )


class ResultFolder:
    """Holds a new or empty folder for one run, and keeps the files in it whole at every moment."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._claim = path / ".running"

    def __enter__(self) -> Self:
        require_unused(self.path)
        self._created = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._claim.touch(exist_ok=False)
        except FileExistsError:
            raise ValueError(f"out={self.path} is in use by another run") from None
        return self

    def __exit__(self, *exception: object) -> None:
        self._claim.unlink(missing_ok=True)
        if self._created:
            with suppress(OSError):  # Only a folder that stayed empty goes.
                self.path.rmdir()

    def write(self, result: Result, programs: list[ProgramLine], calls: Iterable[CallLine] = ()) -> None:
        # The summary goes last, so it never tells of programs that are not stored.
        self._replace("programs.jsonl", "".join(json.dumps(line, default=repr) + "\n" for line in programs))
        self._replace("calls.jsonl", "".join(json.dumps(line) + "\n" for line in calls))
        self._replace("result.json", json.dumps(result, indent=2, allow_nan=False) + "\n")

    def write_gap(self, workload: str, config: Settings, error: BaseException) -> None:
        """For a cell of a sweep that could not be measured."""
        has_failed = not isinstance(error, Unsupported)
        gap = {
            "format": FORMAT,
            "status": "failed" if has_failed else "unsupported",
            "reason": " ".join(str(error).split()),
            "workload": {"name": workload},
            "config": config,
        }
        self.path.mkdir(parents=True, exist_ok=True)
        self._replace("gap.json", json.dumps(without_secrets(gap), indent=2) + "\n")
        if has_failed:
            self.write_log(error.log if isinstance(error, BackendError) else traceback.format_exc())

    def write_profile(self, events: list[dict[str, Any]]) -> None:
        self._replace("profile.json", json.dumps({"traceEvents": events}, separators=(",", ":")))

    def write_log(self, log: str) -> None:
        if log:
            self._replace("system.log", without_secrets(log))

    def _replace(self, name: str, content: str) -> None:
        draft = self.path / f".{name}.part"
        try:
            with draft.open("w", encoding="utf-8") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.path / name)
        finally:
            draft.unlink(missing_ok=True)
