"""What a workload hands to the harness."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from sglang_repro.lang.program import Program

T = TypeVar("T")


@dataclass(frozen=True)
class Task:
    id: str
    program: Program
    arguments: Mapping[str, Any]
    answer: str | None = None


@dataclass(frozen=True)
class Workload:
    name: str
    tasks: Sequence[Task]
    is_correct: Callable[[Task, Mapping[str, Any]], bool] | None = None
    """Judges a finished program's variables. None if there is no right answer."""
    stand_in: str | None = None
    """What takes the place of data that the paper had and we lack."""

    def __post_init__(self) -> None:
        if not self.tasks:
            raise ValueError(f"the data gives no program for workload={self.name}")

    def fingerprint(self) -> str:
        """Equal for two runs of the same tasks, wherever the data came from."""
        digest = hashlib.sha256(self.name.encode())
        for task in self.tasks:
            digest.update(json.dumps([task.id, task.arguments, task.answer], sort_keys=True).encode())
        return digest.hexdigest()[:16]


def take(available: Sequence[T], size: int | None, default: int | None) -> Sequence[T]:
    """The first `size`, which must exist; without a size, up to `default`."""
    if size is not None and size > len(available):
        raise ValueError(
            f"workload.size={size} is more than the {len(available)} programs that the data gives"
        )
    return available[: size or default]
