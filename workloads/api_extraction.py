"""Three fields from a Wikipedia passage, after a few examples. On an API, one call can answer all three."""

import sglang_repro as sgl
from sglang_repro.harness.data.sources import DataSource
from sglang_repro.harness.data.workload import Task, Workload, take
from sglang_repro.lang.state import ProgramState
from sglang_repro.workloads.sources.hotpotqa import load_biographies

SHOTS = 3
SIZES = {"small": 16, "paper": 64}


@sgl.function(num_api_spec_tokens=32)
def extract(s: ProgramState, examples: str, passage: str) -> None:
    s += f"{examples}Passage: {passage}"
    for field in ("Name", "Born", "Job"):
        # No space after the colon: it belongs to the answer's first token.
        s += f"\n{field}:" + sgl.gen(field.lower(), max_tokens=16, stop="\n", temperature=0)


def build(data: DataSource, scale: str, size: int | None) -> Workload:
    people = load_biographies(data)
    if len(people) <= SHOTS:
        raise ValueError(
            f"the HotpotQA passages hold {len(people)} biographies, and the examples take {SHOTS}"
        )
    examples = "".join(
        f"Passage: {shot.text}\nName: {shot.name}\nBorn: {shot.born}\nJob: {shot.job}\n\n"
        for shot in people[:SHOTS]
    )
    tasks = [
        Task(f"biography/{number}", extract, {"examples": examples, "passage": person.text}, person.born)
        for number, person in enumerate(take(people[SHOTS:], size, SIZES[scale]))
    ]
    return Workload("api_extraction", tasks, lambda task, variables: variables["born"].strip() == task.answer)
