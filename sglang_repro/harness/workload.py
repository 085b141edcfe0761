"""What a workload hands to the harness."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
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
    is_serial: bool = False
    """Its programs run one at a time, in any mode."""
    is_sampled: bool = False
    """Its outputs are random, so two systems need not agree."""
    needs: frozenset[str] = frozenset()
    """Of "regex" and "images": what a system must be able to do, and be warmed up for."""

    def __post_init__(self) -> None:
        if not self.tasks:
            raise ValueError(f"the data gives no program for workload={self.name}")

    def fingerprint(self) -> str:
        """Equal for two runs of the same tasks, wherever the data came from."""
        digest = hashlib.sha256(self.name.encode())
        for task in self.tasks:
            described = [task.id, task.arguments, task.answer]
            digest.update(
                json.dumps(described, sort_keys=True, default=lambda visual: visual.digest).encode()
            )
        return digest.hexdigest()[:16]


def take(available: Iterable[T], size: int | None, default: int | None) -> list[T]:
    """The first `size`, which must exist; without a size, up to `default`."""
    taken = list(islice(available, size or default))
    if size is not None and size > len(taken):
        raise ValueError(f"workload.size={size} is more than the {len(taken)} programs that the data gives")
    return taken


def exactly(tokens: int, **settings: Any) -> dict[str, Any]:
    """Settings for a `gen` that every system must write at the same length, wherever the model would stop."""
    return {"max_tokens": tokens, "ignore_eos": True, "temperature": 0, **settings}
