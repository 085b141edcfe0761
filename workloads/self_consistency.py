"""Self-consistency on GSM8K: several sampled lines of reasoning after one prompt, and then a vote."""

import sglang_repro as sgl
from sglang_repro.harness.data.sources import DataSource
from sglang_repro.harness.data.workload import Task, Workload, exactly, take
from sglang_repro.lang.state import ProgramState
from sglang_repro.workloads.sources.gsm8k import load_problems, majority

SIZES = {"small": 6, "paper": 32}
LENGTHS = {"small": 80, "paper": 256}
SHOTS, SAMPLES = 4, 8


@sgl.function
def sample_paths(s: ProgramState, examples: str, question: str, length: int) -> None:
    s += f"{examples}Problem: {question}\nWorking:"
    forks = s.fork(SAMPLES)
    forks += lambda seed: sgl.gen("path", **exactly(length, temperature=0.7, seed=seed))
    forks.join()


def build(data: DataSource, scale: str, size: int | None) -> Workload:
    examples = "".join(
        f"Problem: {shot.question}\nWorking: {shot.working}\nResult: {shot.answer}\n\n"
        for shot in load_problems(data, "train")[:SHOTS]
    )
    shared = {"examples": examples, "length": LENGTHS[scale]}
    tasks = [
        Task(f"gsm8k/{number}", sample_paths, {"question": problem.question, **shared}, problem.answer)
        for number, problem in enumerate(take(load_problems(data, "test"), size, SIZES[scale]))
    ]
    return Workload(
        "self_consistency",
        tasks,
        lambda task, variables: (
            majority(path.partition("Result:")[2] for path in variables["path"]) == task.answer
        ),
        is_sampled=True,
    )
