"""Questions about images. Those about the same image share it, by its hash."""

import sglang_repro as sgl
from sglang_repro.harness.data.sources import DataSource
from sglang_repro.harness.data.workload import Task, Workload, exactly, take
from sglang_repro.lang.state import ProgramState
from sglang_repro.protocol import Visual
from sglang_repro.workloads.sources.llava_bench import load_questions

SIZES = {"small": 12, "paper": 60}
LENGTHS = {"small": 96, "paper": 768}


@sgl.function
def look(s: ProgramState, image: Visual, question: str, length: int) -> None:
    s += sgl.user(sgl.image(image) + question)
    s += sgl.assistant(sgl.gen("answer", **exactly(length)))


def build(data: DataSource, scale: str, size: int | None) -> Workload:
    tasks = [
        Task(f"question/{number}", look, {"image": image, "question": text, "length": LENGTHS[scale]})
        for number, (image, text) in enumerate(take(load_questions(data), size, SIZES[scale]))
    ]
    return Workload("llava_image", tasks, stand_in=data.stand_in, needs=frozenset(["images"]))
