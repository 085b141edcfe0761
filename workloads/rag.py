"""Retrieval-augmented answers to HotpotQA: shared demonstrations, three retrieved passages, and one call."""

import os

import sglang_repro as sgl
from sglang_repro.harness.data.sources import DataSource
from sglang_repro.harness.data.workload import Task, Workload, exactly, take
from sglang_repro.lang.state import ProgramState
from sglang_repro.workloads.sources.hotpotqa import (
    Question,
    distinct_passages,
    load_questions,
    more_questions,
)

SIZES = {"small": 8, "paper": 150}
DEMONSTRATIONS, PASSAGES, LENGTH = 3, 3, 75

Sourced = list[tuple[Question, list[str]]]


@sgl.function
def answer(s: ProgramState, demonstrations: str, question: str) -> None:
    s += f"Answer each question from its sources, after a line of reasoning.\n\n{demonstrations}{question}"
    s += sgl.gen("reply", **exactly(LENGTH))


def build(data: DataSource, scale: str, size: int | None) -> Workload:
    shown, asked = questions_with_sources(data, scale, size)
    demonstrations = "".join(
        f"{_prompt(one, sources)} {reasoning(one)}\nAnswer: {one.answer}\n\n" for one, sources in shown
    )
    tasks = [
        Task(
            f"hotpotqa/{number}",
            answer,
            {"demonstrations": demonstrations, "question": _prompt(one, sources)},
            one.answer,
        )
        for number, (one, sources) in enumerate(asked)
    ]
    return Workload("rag", tasks, lambda task, variables: is_answer(_final_answer(variables["reply"]), task))


def questions_with_sources(data: DataSource, scale: str, size: int | None) -> tuple[Sourced, Sourced]:
    """The demonstrations, and those to ask. Retrieval happens here, outside the timing."""
    # bm25s starts JAX where it finds it, which would take most of a GPU's memory.
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    import bm25s  # Slow to import.

    corpus = load_questions(data)
    if len(corpus) < DEMONSTRATIONS + (size or SIZES[scale]):
        corpus += more_questions(data, corpus)
    questions = corpus[:DEMONSTRATIONS] + take(corpus[DEMONSTRATIONS:], size, SIZES[scale])
    passages = [f"{passage.title}: {passage.text}" for passage in distinct_passages(corpus)]
    index = bm25s.BM25()
    index.index(bm25s.tokenize(passages, show_progress=False), show_progress=False)
    queries = bm25s.tokenize([question.text for question in questions], show_progress=False)
    hits, _ = index.retrieve(queries, k=min(PASSAGES, len(passages)), show_progress=False)
    sourced = [(one, [passages[hit] for hit in found]) for one, found in zip(questions, hits, strict=True)]
    return sourced[:DEMONSTRATIONS], sourced[DEMONSTRATIONS:]


def reasoning(question: Question) -> str:
    return f"What matters is {' and '.join(question.evidence) or 'in the sources'}."


def is_answer(text: str, task: Task) -> bool:
    return text.strip(" .").lower() == (task.answer or "").strip(" .").lower()


def _prompt(question: Question, sources: list[str]) -> str:
    return "".join(f"Source: {source}\n" for source in sources) + f"Question: {question.text}\nReasoning:"


def _final_answer(reply: str) -> str:
    return reply.partition("Answer:")[2].partition("\n")[0]
