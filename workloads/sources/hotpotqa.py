"""HotpotQA (Yang et al., 2018): questions, each with ten Wikipedia passages."""

import random
import re
from dataclasses import dataclass

from sglang_repro.harness.data.downloads import hub_rows
from sglang_repro.harness.data.files import Row, read_json_rows
from sglang_repro.harness.data.sources import DataSource

HUB_REPOSITORY = "hotpotqa/hotpot_qa"
LOCAL_FILE = "hotpotqa/hotpot_dev_distractor_sample.json"
SAMPLE_QUESTIONS = 200
_BIOGRAPHY = re.compile(r"([^()]+?) \(born ([^();]*\d{4})\) (?:is|was) an? ([^,.]+)[,.]")


@dataclass(frozen=True)
class Passage:
    title: str
    text: str


@dataclass(frozen=True)
class Question:
    text: str
    answer: str
    passages: list[Passage]
    evidence: tuple[str, ...] = ()
    """The titles of the passages that hold the answer."""


@dataclass(frozen=True)
class Biography:
    """A passage that opens with these three facts. A pattern reads them off; nobody labelled them."""

    text: str
    name: str
    born: str
    job: str


def load_questions(data: DataSource) -> list[Question]:
    return data.load(
        local=lambda folder: [_question(row) for row in read_json_rows(folder / LOCAL_FILE)],
        hub=lambda: [_question(row) for row in hub_rows(HUB_REPOSITORY, "distractor", "validation")],
        sample=_synthetic,
    )


def load_corpus(data: DataSource, wanted: int) -> list[Question]:
    """Where a folder has too few questions, those of its whole development set follow, without passages."""
    known = load_questions(data)
    path, asked = data.optional_file("hotpotqa", "hotpot_dev_v1_simplified.json"), {one.text for one in known}
    rows = read_json_rows(path) if path and len(known) < wanted else []
    found = (Question(row.text("question").strip(), row.text("answer").strip(), []) for row in rows)
    return known + [question for question in found if question.text not in asked]


def distinct_passages(questions: list[Question]) -> list[Passage]:
    return list(dict.fromkeys(passage for question in questions for passage in question.passages))


def load_biographies(data: DataSource) -> list[Biography]:
    openings = (_BIOGRAPHY.match(passage.text) for passage in distinct_passages(load_questions(data)))
    return [Biography(opening.string, *opening.groups()) for opening in openings if opening]


def _question(row: Row) -> Question:
    context = row.fields.get("context")
    try:
        pairs = (
            zip(context["title"], context["sentences"], strict=True) if isinstance(context, dict) else context
        )
        passages = [Passage(title.strip(), "".join(sentences).strip()) for title, sentences in pairs or []]
    except (AttributeError, KeyError, TypeError, ValueError):
        passages = []
    if not passages:
        raise row.problem("'context' must be a list of [title, list of sentences]")
    facts = row.fields.get("supporting_facts") or []
    if isinstance(facts, dict):
        titles = facts.get("title", [])
    else:
        titles = [fact[0] for fact in facts if isinstance(fact, list) and fact]
    evidence = tuple(dict.fromkeys(map(str, titles)))
    return Question(row.text("question").strip(), row.text("answer").strip(), passages, evidence)


def _synthetic() -> list[Question]:
    """Entries made up to have the shape of Wikipedia's, for when there is no data."""
    rng = random.Random(0)
    months = ["January", "March", "April", "June", "August", "October", "December"]
    trades = ["Danish rower", "Chilean painter", "Kenyan chemist", "Polish architect", "Canadian violinist"]
    towns = ["a port", "a mining town", "a farming village", "the capital", "a town in the hills"]

    def passage(number: int) -> Passage:
        name, year = f"Person {number}", rng.randint(1930, 1990)
        return Passage(
            name,
            f"{name} (born {rng.randint(1, 28)} {rng.choice(months)} {year}) is a {rng.choice(trades)}. "
            f"They grew up in {rng.choice(towns)} and moved to {rng.choice(towns)} in {year + 19}, "
            f"where they studied for {rng.randint(2, 7)} years. Their work won {rng.randint(2, 9)} national "
            f"prizes between {year + 24} and {year + 33}, and they have since taught more than "
            f"{rng.randint(20, 90)} pupils.",
        )

    passages = [[passage(10 * number + at) for at in range(10)] for number in range(SAMPLE_QUESTIONS)]
    return [
        Question(f"Who was born first, {ten[0].title} or {ten[1].title}?", ten[0].title, ten)
        for ten in passages
    ]
