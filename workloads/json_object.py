"""A whole JSON object under one regex, from a short Wikipedia biography. The keys and layout are forced."""

import sglang_repro as sgl
from sglang_repro.harness.data.sources import DataSource
from sglang_repro.harness.data.workload import Task, Workload, take
from sglang_repro.lang.state import ProgramState
from sglang_repro.workloads.sources.hotpotqa import load_biographies

SIZES = {"small": 16, "paper": 50}
WORDS = "[A-Za-z .'-]"
MONTHS = "January|February|March|April|May|June|July|August|September|October|November|December"
VALUES = {
    "name": f'"{WORDS}{{1,32}}"',
    "birth_year": "[12][0-9]{3}",
    "birth_month": f'"({MONTHS})"',
    "nationality": f'"{WORDS}{{1,16}}"',
    "occupation": f'"{WORDS}{{1,24}}"',
    "field": '"(music|film|sport|politics|science|literature|business|other)"',
    "known_for": f'"{WORDS}{{1,32}}"',
    "still_active": "(true|false)",
}
OBJECT = "\\{\n" + ",\n".join(f'  "{key}": {value}' for key, value in VALUES.items()) + "\n\\}"


@sgl.function
def describe(s: ProgramState, biography: str) -> None:
    s += f"{biography}\n\nThe same facts as a JSON object:\n"
    s += sgl.gen("person", max_tokens=256, temperature=0, regex=OBJECT)


def build(data: DataSource, scale: str, size: int | None) -> Workload:
    tasks = [
        Task(f"biography/{number}", describe, {"biography": person.text}, person.born[-4:])
        for number, person in enumerate(take(load_biographies(data), size, SIZES[scale]))
    ]
    return Workload(
        "json_object",
        tasks,
        lambda task, variables: f'"birth_year": {task.answer},' in variables["person"],
        needs=frozenset(["regex"]),
        stand_in="HotpotQA's biographies, for the paper's fictional characters",
    )
