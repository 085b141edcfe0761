"""Tree of thought on GSM8K: plan, solve, reflect and answer, with two forks at each level; then a vote."""

import sglang_repro as sgl
from sglang_repro.harness.data.sources import DataSource
from sglang_repro.harness.data.workload import Task, Workload, exactly, take
from sglang_repro.lang.state import ProgramState
from sglang_repro.workloads.sources.gsm8k import load_problems, majority

SIZES = {"small": 3, "paper": 32}
LENGTHS = {"small": 48, "paper": 256}
LEVELS = [
    ("plan", "Outline how to solve this, without doing the sums yet.", ""),
    ("solution", "Now follow that outline, and show each sum.", ""),
    ("check", "Go over that working. Is any step wrong?", ""),
    ("answer", "Give the result.", "The result is "),
]


@sgl.function
def search(s: ProgramState, question: str, length: int) -> None:
    leaves, opening = [s], f"{question}\n"
    for name, request, lead_in in LEVELS:
        for leaf in leaves:
            leaf += sgl.user(opening + request)
        leaves, opening = [branch for leaf in leaves for branch in leaf.fork(2)], ""
        for seed, leaf in enumerate(leaves):
            leaf += sgl.assistant(lead_in + sgl.gen(name, **exactly(length, temperature=0.001, seed=seed)))


def build(data: DataSource, scale: str, size: int | None) -> Workload:
    tasks = [
        Task(
            f"gsm8k/{number}",
            search,
            {"question": problem.question, "length": LENGTHS[scale]},
            problem.answer,
        )
        for number, problem in enumerate(take(load_problems(data, "test"), size, SIZES[scale]))
    ]
    return Workload(
        "tree_of_thought",
        tasks,
        lambda task, variables: majority(variables["answer"]) == task.answer,
        is_nearly_greedy=True,
    )
