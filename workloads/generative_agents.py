"""Generative agents, replayed: one short call for each event, from five templates, strictly one at a time."""

import random
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import sglang_repro as sgl
from sglang_repro.harness.data.files import read_json_rows
from sglang_repro.harness.data.sources import DataSource
from sglang_repro.harness.data.workload import Task, Workload, exactly, take
from sglang_repro.lang.state import ProgramState
from sglang_repro.workloads.sources.residents import Resident, load_residents

SIZES = {"small": 40, "paper": 1000}

SETTING = """\
You keep the records of a simulated town. Its residents wake, eat, work, meet and sleep as people do, and \
each thing that one of them does or recalls is written down as an event. Other parts of the simulation \
read your records and act on them, so keep exactly to the form of the examples, and add no remarks.
"""


class Template(NamedTuple):
    label: str
    length: int
    task: str
    examples: dict[str, str]


TEMPLATES = [
    Template("Weight", 2, "Say how much an event matters to its resident, from 1 for routine to 9.",
        {"rinses a cup": "1", "buys stamps": "2", "argues with a neighbour": "5", "is offered a post": "8"}),
    Template("Triple", 20, "Reduce an event to its subject, its verb and its object, in brackets.",
        {"the baker kneads dough": "(baker, knead, dough)", "the nurse lost a key": "(nurse, lose, key)"}),
    Template("Emoji", 6, "Draw an event in at most two emoji, for the map.",
        {"waters the roses": "🌹💧", "takes a nap": "😴", "fries an egg": "🍳", "rehearses a song": "🎵"}),
    Template("Sector", 10, "Pick, from the sectors that a resident knows, the one where an event belongs.",
        {"borrows a novel": "the library", "collects a remedy": "the pharmacy", "goes jogging": "the park"}),
    Template("Area", 5, "Pick, from the areas of one sector, the one where an event belongs.",
        {"brushes their teeth": "bathroom", "boils some rice": "kitchen", "pulls up weeds": "garden"}),
]  # fmt: skip


@sgl.function
def react_to_event(s: ProgramState, prompt: str, max_tokens: int) -> None:
    s += prompt + sgl.gen("record", **exactly(max_tokens))


def build(data: DataSource, scale: str, size: int | None) -> Workload:
    if own := data.optional_file("generative_agents", "calls.jsonl"):
        calls = [(row.text("prompt"), row.count("max_tokens")) for row in read_json_rows(own)]
    else:
        calls = list(islice(_calls(load_residents(data)), size or SIZES[scale]))
        data.stand_in = "calls drawn from the residents' memories, for the paper's recorded trace"
    tasks = [
        Task(f"event/{number}", react_to_event, {"prompt": prompt, "max_tokens": max_tokens})
        for number, (prompt, max_tokens) in enumerate(take(calls, size, SIZES[scale]))
    ]
    return Workload("generative_agents", tasks, stand_in=data.stand_in, is_serial=True)


def _calls(residents: list[Resident]) -> Iterator[tuple[str, int]]:
    rng = random.Random(0)
    while True:
        resident, (label, length, task, examples) = rng.choice(residents), rng.choice(TEMPLATES)
        sector = rng.choice(list(resident.places))
        known = {
            "Sector": ", ".join(resident.places),
            "Area": f"in {sector}, {', '.join(resident.places[sector])}",
        }
        prompt = f"{task}\n{SETTING}\n" + "".join(
            f"Event: {event}\n{label}: {record}\n\n" for event, record in examples.items()
        )
        prompt += f"Resident: {resident.about}\n" + (f"Known: {known[label]}\n" if label in known else "")
        time = f"{rng.randrange(6, 23)}:{rng.randrange(60):02}"
        event = f"at {time}, {resident.name} recalls: {rng.choice(resident.memories)}"
        yield f"{prompt}Event: {event}\n{label}:", length
