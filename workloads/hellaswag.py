"""HellaSwag (Zellers et al., 2019): twenty shared examples, then a `select` among a story's four endings."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import sglang_repro as sgl
from sglang_repro.harness.data.downloads import hub_rows
from sglang_repro.harness.data.files import Row, read_json_rows
from sglang_repro.harness.data.sources import DataSource
from sglang_repro.harness.data.workload import Task, Workload, take
from sglang_repro.lang.state import ProgramState

HUB_REPOSITORY = "Rowan/hellaswag"
SHOTS = 20
SIZES = {"small": 32, "paper": 200}


@sgl.function
def choose_ending(s: ProgramState, examples: str, opening: str, endings: list[str]) -> None:
    s += examples + opening
    s += sgl.select("answer", choices=endings)


@dataclass(frozen=True)
class Story:
    opening: str
    endings: list[str]
    right_ending: str


def build(data: DataSource, scale: str, size: int | None) -> Workload:
    rows = data.load(
        local=lambda folder: read_json_rows(folder / "hellaswag" / "hellaswag_val.jsonl"),
        hub=lambda: hub_rows(HUB_REPOSITORY, "data", "validation"),
        sample=lambda: _synthetic(SHOTS + (size or SIZES[scale])),
    )
    if len(rows) <= SHOTS:
        raise rows[-1].problem(f"the data ends here, but the examples alone take {SHOTS} rows")
    examples = "".join(f"{story.opening}{story.right_ending}\n\n" for story in map(_story, rows[:SHOTS]))
    # The examples' own rows are not scored: their answers are in the prompt.
    stories = map(_story, take(rows[SHOTS:], size, SIZES[scale]))
    tasks = [
        Task(
            f"hellaswag/{number}",
            choose_ending,
            {"examples": examples, "opening": story.opening, "endings": story.endings},
            story.right_ending,
        )
        for number, story in enumerate(stories, SHOTS)
    ]
    return Workload("hellaswag", tasks, lambda task, variables: variables["answer"] == task.answer)


def _story(row: Row) -> Story:
    endings, label = row.fields.get("endings"), row.fields.get("label")
    if not isinstance(endings, list) or not all(isinstance(end, str) and end.strip() for end in endings):
        raise row.problem("'endings' must be a list of texts")
    # The Hub's labels are strings, and a data frame may have made floats of them.
    if (number := str(label).strip().removesuffix(".0")) not in map(str, range(len(endings))):
        raise row.problem(f"'label' must number one of the {len(endings)} endings from 0, not {label!r}")
    # The space belongs to the ending, where the tokenizer joins it to the first word.
    endings = [f" {ending.strip()}" for ending in endings]
    opening = f"{row.text('activity_label').strip()}: {row.text('ctx').strip()}"
    return Story(opening, endings, endings[int(number)])


def _synthetic(count: int) -> Sequence[Row]:
    """Stories made up to have HellaSwag's shape, for when there is no data."""
    rng = random.Random(0)
    chores = {
        "Making tea": ("fills a kettle and waits for it to boil", "pours the hot water over the leaves"),
        "Mending a tyre": ("turns a bicycle upside down", "presses a patch firmly over the hole"),
        "Planting beans": ("digs a shallow trench in the soil", "drops the seeds in and covers them up"),
        "Painting a fence": ("stirs a tin of green paint", "brushes it evenly along the boards"),
        "Baking bread": ("kneads some dough on a floured table", "slides the loaf into the hot oven"),
        "Washing a car": ("fills a bucket with soapy water", "wipes the doors down with a sponge"),
    }
    rows = []
    for number in range(count):
        activities = rng.sample(sorted(chores), 4)
        label = rng.randrange(4)
        person = rng.choice(["woman", "man", "teenager", "neighbour", "student"])
        fields = {
            "activity_label": activities[label],
            "ctx": f"A {person} {chores[activities[label]][0]}. After {number + 2} minutes, the {person}",
            "endings": [f"{chores[activity][1]}, taking care not to hurry." for activity in activities],
            "label": label,
        }
        rows.append(Row(f"synthetic row {number}", fields))
    return rows
