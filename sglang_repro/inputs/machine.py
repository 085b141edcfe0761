"""The cores and the memory that this process may use, which in a container are not all that it sees."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path("/")


def allowed_cpus() -> list[int]:
    """The logical CPUs that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def usable_cores() -> list[int]:
    """A CPU of each allowed physical core, and no more of those than the CPU quota pays for."""
    by_core: dict[str, int] = {}
    for cpu in allowed_cpus():
        siblings = _words(ROOT / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        by_core.setdefault(siblings[0] if siblings else str(cpu), cpu)
    paid_for = [len(by_core)]
    for group in _control_groups("cpu"):
        version_1 = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        match _words(group / "cpu.max") or version_1:
            case [quota, period] if quota.isdigit():
                paid_for.append(max(1, int(quota) // int(period)))
    return list(by_core.values())[: min(paid_for)]


def usable_memory_bytes() -> int:
    files = ("memory.max", "memory.limit_in_bytes")
    limits = [word for group in _control_groups("memory") for name in files for word in _words(group / name)]
    return min([psutil.virtual_memory().total, *map(int, filter(str.isdigit, limits))])


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of our cgroup and its ancestors, whose limits hold too. Version 2 names no controller."""
    for line in _words(ROOT / "proc/self/cgroup", separator="\n"):
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            inner = Path(group.lstrip("/"))
            yield from (ROOT / "sys/fs/cgroup" / controllers / one for one in (inner, *inner.parents))


def _words(file: Path, separator: str | None = None) -> list[str]:
    with suppress(OSError):
        return list(filter(None, file.read_text().split(separator)))
    return []
