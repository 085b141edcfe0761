"""Requests of any shape, on random words: one shared prefix, some tokens of their own, and a fixed output."""

import random

import sglang_repro as sgl
from sglang_repro.harness.data.sources import DataSource
from sglang_repro.harness.data.workload import Task, Workload, exactly
from sglang_repro.lang.state import ProgramState
from sglang_repro.protocol import require_integer
from sglang_repro.traffic.layout.synthetic_text import words


@sgl.function
def complete(s: ProgramState, prompt: str, length: int) -> None:
    s += prompt + sgl.gen("reply", **exactly(length))


def build(data: DataSource, size: int, shared: int, own: int, output: int) -> Workload:
    for name, value in (("size", size), ("own", own), ("output", output)):
        require_integer(f"workload.{name}", value, 1)
    require_integer("workload.shared", shared, 0)
    data.origin = "sample"
    rng = random.Random(0)
    prefix = words(rng, shared)
    prompts = (f"{prefix} {words(rng, own)}" for _ in range(size))
    tasks = [
        Task(f"request/{n}", complete, {"prompt": one, "length": output}) for n, one in enumerate(prompts)
    ]
    return Workload("shared_prefix", tasks)
