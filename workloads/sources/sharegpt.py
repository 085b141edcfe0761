"""First turns of conversations, each with its recorded reply."""

import random
from collections.abc import Iterator
from pathlib import Path

from sglang_repro.harness.data.downloads import hub_file
from sglang_repro.harness.data.files import Row, leading_json_rows, read_json_rows
from sglang_repro.harness.data.sources import DataSource
from sglang_repro.traffic.layout.synthetic_text import sentences

HUB_FILE = ("anon8231489123/ShareGPT_Vicuna_unfiltered", "ShareGPT_V3_unfiltered_cleaned_split.json")
MODELS = ("gpt", "chatgpt", "assistant", "bing", "bard")
STAND_IN = "Vicuna-bench's and MT-Bench's questions with their recorded answers, for ShareGPT"

Exchange = tuple[str, str]  # A prompt and its reply.


def load_exchanges(data: DataSource) -> Iterator[Exchange]:
    def from_folder(folder: Path) -> Iterator[Exchange]:
        if own := sorted(folder.glob("sharegpt/[!.]*.json*")):
            return _from_sharegpt(own[0])
        data.stand_in = STAND_IN
        return _from_benchmarks(folder)

    return data.load(local=from_folder, hub=lambda: _from_sharegpt(hub_file(*HUB_FILE)), sample=_synthetic)


def _from_sharegpt(path: Path) -> Iterator[Exchange]:
    for row in leading_json_rows(path):
        turns = row.fields.get("conversations")
        if not isinstance(turns, list) or not all(
            isinstance(t, dict) and isinstance(t.get("value"), str) for t in turns
        ):
            raise row.problem("'conversations' must be a list of turns, each with 'from' and 'value'")
        spoken = [(str(turn.get("from")).strip(" .").lower(), turn["value"]) for turn in turns]
        match [turn for turn in spoken if turn[0] != "system"]:
            case [("human" | "user", prompt), (_, reply), *_]:
                yield prompt, reply
            case [(speaker, _), _, *_] if speaker not in MODELS:
                raise row.problem(
                    f"'from' must be human, user, system or {', '.join(MODELS)}, not {speaker!r}"
                )


def _from_benchmarks(folder: Path) -> Iterator[Exchange]:
    for name, answers in (
        ("vicuna_bench", "answer_vicuna-13b.jsonl"),
        ("mt_bench", "reference_answer/gpt-4.jsonl"),
    ):
        replies = {row.fields.get("question_id"): row for row in read_json_rows(folder / name / answers)}
        for question in read_json_rows(folder / name / "question.jsonl"):
            if reply := replies.get(question.fields.get("question_id")):
                yield _first_turn(question), _first_turn(reply)


def _first_turn(row: Row) -> str:
    match row.fields:
        case {"text": str(text)} | {"turns": [str(text), *_]} | {"choices": [{"turns": [str(text), *_]}, *_]}:
            return text
    raise row.problem("expected 'text', 'turns' or 'choices'")


def _synthetic() -> Iterator[Exchange]:
    rng = random.Random(0)
    while True:
        yield sentences(rng, rng.randint(12, 200)).removeprefix("The "), sentences(rng, rng.randint(24, 320))
