"""Chat sessions of four turns on random words. A session shares nothing but its own history."""

import random

import sglang_repro as sgl
from sglang_repro.harness.data.sources import DataSource
from sglang_repro.harness.data.workload import Task, Workload, exactly
from sglang_repro.lang.state import ProgramState
from sglang_repro.traffic.layout.synthetic_text import words

SIZES = {"small": 4, "paper": 20}
TURNS = 4
# The least tokens in and out; a turn has up to twice as many.
LENGTHS = {
    "small": {"short": (256, 4), "long": (64, 64)},
    "paper": {"short": (256, 4), "long": (256, 256)},
}


@sgl.function
def chat(s: ProgramState, turns: list[tuple[str, int]]) -> None:
    for number, (text, length) in enumerate(turns, 1):
        s += text + sgl.gen(f"reply_{number}", **exactly(length))


def build(data: DataSource, scale: str, size: int | None, replies: str) -> Workload:
    data.origin = "sample"
    least_in, least_out = LENGTHS[scale][replies]
    tasks = []
    for number in range(size or SIZES[scale]):
        rng = random.Random(number)
        turns = [
            (f" {words(rng, rng.randint(least_in, 2 * least_in))}", rng.randint(least_out, 2 * least_out))
            for _ in range(TURNS)
        ]
        tasks.append(Task(f"session/{number}", chat, {"turns": turns}))
    return Workload(f"multi_turn_{replies}", tasks)
