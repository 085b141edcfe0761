"""MMLU (Hendrycks et al., 2021): five worked questions that a subject shares, then one token of answer."""

import random
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import sglang_repro as sgl
from sglang_repro.harness.data.downloads import hub_rows
from sglang_repro.harness.data.files import Row, read_csv_rows
from sglang_repro.harness.data.sources import DataSource
from sglang_repro.harness.data.workload import Task, Workload, take
from sglang_repro.lang.state import ProgramState
from sglang_repro.results.cells import grouped

HUB_REPOSITORY = "cais/mmlu"
LETTERS = ("A", "B", "C", "D")
SHOTS = 5
SMALL_SIZE, SMALL_PER_SUBJECT = 32, 8
PAPER_SUBJECTS = 10


@sgl.function
def answer_question(s: ProgramState, examples: str, question: str) -> None:
    s += examples + question
    s += sgl.gen("answer", max_tokens=1, temperature=0)


@dataclass(frozen=True)
class Question:
    text: str
    options: list[str]
    answer: str

    def prompt(self) -> str:
        options = "".join(f"{letter}. {text}\n" for letter, text in zip(LETTERS, self.options, strict=True))
        return f"{self.text}\n{options}Answer:"


@dataclass(frozen=True)
class Subject:
    name: str
    shots: list[Question]
    questions: list[Question]

    def tasks(self) -> list[Task]:
        examples = f"A quiz on {self.name.replace('_', ' ')}. Each question has one right option.\n\n"
        examples += "".join(f"{shot.prompt()} {shot.answer}\n\n" for shot in self.shots[:SHOTS])
        return [
            Task(
                f"{self.name}/{n}", answer_question, {"examples": examples, "question": q.prompt()}, q.answer
            )
            for n, q in enumerate(self.questions)
        ]


def build(data: DataSource, scale: str, size: int | None) -> Workload:
    subjects: Iterable[Subject] = data.load(
        local=lambda folder: _from_folder(folder / "mmlu"),
        hub=_from_hub,
        sample=lambda: _synthetic(size),
    )
    if scale == "paper":
        subjects = islice(subjects, None if size else PAPER_SUBJECTS)
        tasks = take([task for subject in subjects for task in subject.tasks()], size, None)
    else:
        tasks = take(_few_per_subject(subjects, size or SMALL_SIZE), size, SMALL_SIZE)
    return Workload("mmlu", tasks, lambda task, variables: variables["answer"].strip() == task.answer)


def _few_per_subject(subjects: Iterable[Subject], wanted: int) -> list[Task]:
    """Eight questions of each subject in turn, and the next eight only when the subjects run out."""
    turns: defaultdict[int, list[Task]] = defaultdict(list)
    for subject in subjects:
        for number, task in enumerate(subject.tasks()):
            turns[number // SMALL_PER_SUBJECT].append(task)
        if len(turns[0]) >= wanted:
            break
    return [task for turn in turns.values() for task in turn]


def _from_folder(folder: Path) -> Iterator[Subject]:
    def read(split: str, subject: str) -> list[Question]:
        rows = read_csv_rows(folder / split / f"{subject}_{split}.csv", ["question", *LETTERS, "answer"])
        return [_question(row) for row in rows]

    names = sorted(file.name.removesuffix("_test.csv") for file in folder.glob("test/[!.]*_test.csv"))
    if not names:
        raise ValueError(f"data.dir has no MMLU questions: expected {folder}/test/SUBJECT_test.csv")
    return (Subject(name, read("dev", name), read("test", name)) for name in names)


def _question(row: Row) -> Question:
    answer = row.text("answer").strip().upper()
    if answer not in LETTERS:
        raise row.problem(f"the answer must be A, B, C or D, not {row.text('answer')!r}")
    return Question(row.text("question").strip(), [row.fields[letter].strip() for letter in LETTERS], answer)


def _from_hub() -> Iterator[Subject]:
    def by_subject(split: str) -> dict[str, list[Row]]:
        return grouped(hub_rows(HUB_REPOSITORY, "all", split), lambda row: row.text("subject"))

    def subject(name: str) -> Subject:
        if name not in dev:
            raise test[name][0].problem(f"the dev split has no examples of {name!r}")
        return Subject(name, list(map(_hub_question, dev[name])), list(map(_hub_question, test[name])))

    dev, test = by_subject("dev"), by_subject("test")
    return map(subject, sorted(test))


def _hub_question(row: Row) -> Question:
    match row.fields.get("choices"):
        case [str(), str(), str(), str()] as options:
            if (answer := row.count("answer")) >= len(LETTERS):
                raise row.problem(f"'answer' must be 0, 1, 2 or 3, not {answer}")
            # Some of MMLU's texts hold carriage returns, which the CSV reader makes plain line ends of.
            text, *options = (re.sub("\r\n?", "\n", one).strip() for one in (row.text("question"), *options))
            return Question(text, options, LETTERS[answer])
    raise row.problem("'choices' must be a list of four texts")


def _synthetic(size: int | None) -> Iterator[Subject]:
    """Sums made up to have MMLU's shape, for when there is no data."""
    rng = random.Random(0)

    def question(place: str, things: str) -> Question:
        first, more, fewer = rng.randint(40, 90), rng.randint(10, 40), rng.randint(2, 30)
        right = first + more - fewer
        options = rng.sample([right, right + 3, right - 5, right + 10], 4)
        text = (
            f"{first} {things} are counted in {place} on Monday. During the week {more} more arrive, and "
            f"{fewer} are taken away. How many {things} are there when the week is over?"
        )
        return Question(text, [f"{option} {things}" for option in options], LETTERS[options.index(right)])

    places = {"books": "a library", "boats": "a harbour", "sheep": "a field", "crates": "a warehouse"}
    count = max(SMALL_PER_SUBJECT, size or 0)
    for things, place in places.items():
        questions = [question(place, things) for _ in range(SHOTS + count)]
        yield Subject(f"counting_{things}", questions[:SHOTS], questions[SHOTS:])
