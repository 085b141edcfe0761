"""The code, packages and hardware that a result came from, and the memory that it took."""

import json
import platform
import re
import resource
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from sglang_repro.inputs.machine import allowed_cpus

PACKAGES = ("sglang-repro", "torch", "transformers", "tokenizers", "numpy", "hydra-core")
OTHER_FILES = 32


def describe_environment() -> dict[str, Any]:
    return {
        **_source_version(),
        "hardware": {
            "cpu": cpu_model(),
            "cores": len(allowed_cpus()),
            "memory_gb": round(psutil.virtual_memory().total / 1e9, 1),
        },
        "platform": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "packages": {name: metadata.version(name) for name in PACKAGES},
    }


def cpu_model() -> str:
    """A virtual machine gives one name to several generations, which their numbers tell apart."""
    name, family, model = (_proc_field("cpuinfo", field) for field in ("model name", "cpu family", "model"))
    return (name or platform.machine()) + (f" (family {family}, model {model})" if family else "")


def allow_connections(count: int) -> None:
    """Raises the limit on open files as far as it goes, since a program's branches need more than one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        wanted = max(soft, 2**16 if hard == resource.RLIM_INFINITY else hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        soft = wanted
    if 0 <= soft < count + OTHER_FILES:
        raise ValueError(
            f"concurrency={count} needs more than {soft} open files: lower it, or raise `ulimit -n`"
        )


@cache  # What is committed in the middle of a sweep is not the code that runs.
def _source_version() -> dict[str, Any]:
    """This package's own commit: never that of a project which merely holds the virtual environment."""
    checkout = Path(__file__).resolve().parents[3]
    if (checkout / ".git").exists():
        with suppress(OSError, ValueError):
            commit, changes = git("rev-parse", "HEAD", cwd=checkout), git("status", "-s", cwd=checkout)
            return {"commit": commit, "dirty": bool(changes)}
    origin = json.loads(metadata.distribution("sglang-repro").read_text("direct_url.json") or "{}")
    return {"commit": origin.get("vcs_info", {}).get("commit_id"), "dirty": None}


def git(*arguments: str, cwd: Path | None = None) -> str:
    done = subprocess.run(["git", *arguments], cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        raise ValueError(f"git {' '.join(arguments)}: {done.stderr.strip()}")
    return done.stdout.strip()


def reset_peak_memory() -> None:
    """So that a sweep's cell is not charged for the one before. It works only on Linux."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory_mb() -> float:
    if peak := _proc_field("self/status", "VmHWM"):  # Unlike ru_maxrss, not inherited from the parent.
        return int(peak.split()[0]) * 1024 / 1e6
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    )


def _proc_field(file: str, name: str) -> str | None:
    with suppress(OSError):
        if found := re.search(rf"^{name}\s*:\s*(.+)$", Path("/proc", file).read_text(), re.MULTILINE):
            return found[1]
    return None
