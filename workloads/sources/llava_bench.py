"""LLaVA-Bench's questions (Liu et al., 2023), and images and videos to ask about."""

import random
from collections.abc import Iterator
from functools import cache
from itertools import count, cycle, islice
from pathlib import Path

from PIL import Image, ImageDraw

from sglang_repro.harness.data.downloads import hub_rows
from sglang_repro.harness.data.files import Row, read_json_rows
from sglang_repro.harness.data.sources import DataSource
from sglang_repro.inputs.images import decode, read_image, read_video
from sglang_repro.protocol import Visual

HUB_REPOSITORY = "lmms-lab/llava-bench-in-the-wild"
IMAGE_STAND_IN = "crops of unrelated photographs, for LLaVA-Bench's images"
VIDEO_STAND_IN = "pans across photographs, for ActivityNet's videos"
SAMPLE_QUESTIONS = (
    "What is shown here?",
    "Describe the colours in detail.",
    "Where might this have been made?",
)

Question = tuple[Visual, str]


def load_questions(data: DataSource) -> Iterator[Question]:
    def from_folder(folder: Path) -> Iterator[Question]:
        rows = read_json_rows(folder / "llava_bench" / "questions.jsonl")
        if own := data.optional_file("llava_bench", "images"):
            image_named = cache(lambda name: read_image(own / name))
        else:
            crops, data.stand_in = _crops(_photographs(folder)), IMAGE_STAND_IN
            image_named = cache(lambda name: read_image(next(crops)))
        return ((image_named(Path(row.text("image")).name), row.text("text").strip()) for row in rows)

    def from_hub(row: Row) -> Question:
        match row.fields.get("image"):
            case {"bytes": bytes(content)}:
                decode(content, f"the image of {row.place}")  # So that a fault names its row.
                return read_image(content), row.text("question").strip()
        raise row.problem("'image' must hold an image's bytes")

    return data.load(
        local=from_folder,
        hub=lambda: map(from_hub, hub_rows(HUB_REPOSITORY, "data", "train")),
        sample=lambda: ((image, text) for image in map(read_image, _drawings()) for text in SAMPLE_QUESTIONS),
    )


def load_videos(data: DataSource, frames: int) -> Iterator[Visual]:
    def pans(images: Iterator[Image.Image]) -> Iterator[Visual]:
        return (
            read_video([_window(one, 0.7, at / frames) for at in range(frames)], frames) for one in images
        )

    def from_folder(folder: Path) -> Iterator[Visual]:
        if data.optional_file("videos"):
            return (read_video(path, frames) for path in _files(folder / "videos"))
        data.stand_in = VIDEO_STAND_IN
        return pans(_crops(_photographs(folder)))

    return data.load(local=from_folder, hub=None, sample=lambda: pans(_drawings()))


def _files(folder: Path) -> list[Path]:
    notes = ("", ".md", ".txt", ".json", ".db", ".ini")
    files = [path for path in sorted(folder.glob("[!.]*")) if path.suffix.lower() not in notes]
    if not files:
        raise ValueError(f"data.dir has no files in {folder}")
    return files


def _photographs(folder: Path) -> list[Image.Image]:
    return [decode(read_image(path).frames[0]) for path in islice(_files(folder / "images"), 24)]


def _crops(photographs: list[Image.Image]) -> Iterator[Image.Image]:
    """All different, so that no two share a cache key."""
    for number, photograph in enumerate(cycle(photographs)):
        yield _window(photograph, 0.97 ** (number // len(photographs)), 0.5)


def _window(image: Image.Image, share: float, across: float) -> Image.Image:
    width, height = (max(1, round(side * share)) for side in image.size)
    left, top = round((image.width - width) * across), (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))


def _drawings() -> Iterator[Image.Image]:
    for seed in count():
        rng, image = random.Random(seed), Image.new("RGB", (512, 384), "white")
        for _ in range(12):
            centre, colour = (rng.randrange(512), rng.randrange(384)), tuple(rng.randbytes(3))
            ImageDraw.Draw(image).circle(centre, rng.randint(20, 80), colour)
        yield image
