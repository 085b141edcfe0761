"""GSM8K (Cobbe et al., 2021): arithmetic word problems, and a vote among answers to them."""

import random
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from sglang_repro.harness.data.downloads import hub_rows
from sglang_repro.harness.data.files import Row, read_json_rows
from sglang_repro.harness.data.sources import DataSource

HUB_REPOSITORY = "openai/gsm8k"
NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")


@dataclass(frozen=True)
class Problem:
    question: str
    working: str
    answer: str


def load_problems(data: DataSource, split: str) -> list[Problem]:
    return data.load(
        local=lambda folder: [_problem(row) for row in read_json_rows(folder / "gsm8k" / f"{split}.jsonl")],
        hub=lambda: [_problem(row) for row in hub_rows(HUB_REPOSITORY, "main", split)],
        sample=lambda: _synthetic(random.Random(split)),
    )


def majority(answers: Iterable[str]) -> str | None:
    """Each text votes with its first number."""
    votes = Counter(found[0].replace(",", "") for answer in answers if (found := NUMBER.search(answer)))
    return max(votes, key=votes.__getitem__, default=None)


def _problem(row: Row) -> Problem:
    working, mark, answer = row.text("answer").rpartition("####")
    if not mark:
        raise row.problem("'answer' must end with #### and the result")
    return Problem(
        row.text("question").strip(), re.sub("<<.*?>>", "", working).strip(), answer.strip().replace(",", "")
    )


def _synthetic(rng: random.Random) -> list[Problem]:
    def problem(boxes: int, each: int, sold: int) -> Problem:
        left = boxes * each - sold
        return Problem(
            f"A shop takes in {boxes} boxes of pears on Monday, with {each} pears in each box. "
            f"By Friday it has sold {sold} of the pears, and none has gone bad. How many are left to sell?",
            f"The shop took in {boxes} * {each} = {boxes * each} pears.\n"
            f"That leaves {boxes * each} - {sold} = {left}.",
            str(left),
        )

    return [problem(rng.randint(5, 20), rng.randint(12, 40), rng.randint(5, 59)) for _ in range(200)]
