"""What a workload hands to the harness."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any, TypeVar

from sglang_repro.lang.program import Program
from sglang_repro.protocol import Visual

T = TypeVar("T")


@dataclass(frozen=True)
class Task:
    id: str
    program: Program
    arguments: Mapping[str, Any]
    answer: str | None = None
    tenant: str | None = None
    """Whose program it is. Policies see it, and results have figures for each."""
    longest_call: int = 0
    """About how many tokens, if it is known beforehand. A search first tries whether the longest fit."""
    cache_pass: int = 0
    """Unless it is 0, its prompts get a prefix by which they share nothing with another pass's."""

    def in_pass(self, earlier: int) -> "Task":
        return replace(self, id=name_in_pass(self.id, earlier), cache_pass=earlier) if earlier else self


def name_in_pass(name: str, earlier: int) -> str:
    return f"{name} pass {earlier + 1}" if earlier else name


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
    is_nearly_greedy: bool = field(default=False, kw_only=True)
    """It samples only at near-ties, where the rounding that comes with another batch can change a draw."""
    needs: frozenset[str] = frozenset()
    """Of "regex" and "images": what a system must be able to do, and be warmed up for."""
    offsets: Sequence[float] = ()
    """When each program is due, if it was recorded."""
    is_private: bool = False
    """Its results hold hashes in place of text."""
    source: str | None = None
    """A hash of a user's own code."""
    constants: str | None = None
    """A hash of the texts that it defines, which it may have read from other files."""

    def __post_init__(self) -> None:
        if not self.tasks:
            raise ValueError(f"the data gives no program for workload={self.name}")

    def fingerprint(self) -> str:
        """Equal for two runs of the same tasks, wherever the data came from."""
        return (hashlib.sha256(self.key).digest() if self.is_private else self.key).hex()[:16]

    @cached_property
    def key(self) -> bytes:
        """A hash of all the tasks. It also keys a private workload's hashes, as only the data gives it."""
        digest = hashlib.sha256(self.name.encode())
        for task in self.tasks:
            described = [task.id, task.arguments, task.answer, *[task.tenant] * self.is_private]
            digest.update(json.dumps(described, sort_keys=True, default=_content).encode())
        digest.update("".join(f"{offset:.6f} " for offset in self.offsets[: len(self.tasks)]).encode())
        return digest.digest()


def _content(value: Any) -> Any:
    """What JSON cannot hold, without the addresses that differ from run to run."""
    if isinstance(value, Visual):
        return value.digest
    if hasattr(value, "tobytes"):
        return hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    return re.sub(r" at 0x\w+", "", repr(value))


def take(available: Iterable[T], size: int | None, default: int | None) -> list[T]:
    """The first `size`, which must exist; without a size, up to `default`."""
    taken = list(islice(available, size or default))
    if size is not None and size > len(taken):
        raise ValueError(f"workload.size={size} is more than the {len(taken)} programs that the data gives")
    return taken


def exactly(tokens: int, **settings: Any) -> dict[str, Any]:
    """Settings for a `gen` that every system must write at the same length, wherever the model would stop."""
    return {"max_tokens": tokens, "ignore_eos": True, "temperature": 0, **settings}
