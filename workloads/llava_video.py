"""Questions about videos, each given as evenly spaced frames. Those about the same video share it."""

import sglang_repro as sgl
from sglang_repro.harness.data.sources import DataSource
from sglang_repro.harness.data.workload import Task, Workload, exactly, take
from sglang_repro.lang.state import ProgramState
from sglang_repro.protocol import Visual
from sglang_repro.workloads.sources.llava_bench import load_videos

SIZES = {"small": 6, "paper": 24}
FRAMES = {"small": 3, "paper": 16}
LENGTHS = {"small": 48, "paper": 256}
QUESTIONS = ("What happens in this video?", "Where does it take place?", "What changes from start to end?")


@sgl.function
def watch(s: ProgramState, video: Visual, question: str, length: int) -> None:
    s += sgl.user(sgl.video(video, len(video.frames)) + question)
    s += sgl.assistant(sgl.gen("answer", **exactly(length)))


def build(data: DataSource, scale: str, size: int | None) -> Workload:
    videos = load_videos(data, FRAMES[scale])
    asked = (
        {"video": video, "question": text, "length": LENGTHS[scale]} for video in videos for text in QUESTIONS
    )
    tasks = [
        Task(f"question/{number}", watch, one) for number, one in enumerate(take(asked, size, SIZES[scale]))
    ]
    return Workload("llava_video", tasks, stand_in=data.stand_in, needs=frozenset(["images"]))
