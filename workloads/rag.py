"""Retrieval-augmented answers to HotpotQA: shared demonstrations, three retrieved passages, and one call."""

import sglang_repro as sgl
from sglang_repro.harness.data import DataSource
from sglang_repro.harness.workload import Task, Workload, exactly, take
from sglang_repro.lang.state import ProgramState
from sglang_repro.workloads.sources.hotpotqa import (
    Question,
    distinct_passages,
    load_questions,
    more_questions,
)

SIZES = {"small": 8, "paper": 150}
DEMONSTRATIONS, PASSAGES, LENGTH = 3, 3, 75


@sgl.function
def answer(s: ProgramState, demonstrations: str, question: str) -> None:
    s += f"Answer each question from its sources, after a line of reasoning.\n\n{demonstrations}{question}"
    s += sgl.gen("reply", **exactly(LENGTH))


def build(data: DataSource, scale: str, size: int | None) -> Workload:
    questions = load_questions(data)
    if len(questions) < DEMONSTRATIONS + (size or SIZES[scale]):
        questions += more_questions(data, questions)
    shown, asked = questions[:DEMONSTRATIONS], take(questions[DEMONSTRATIONS:], size, SIZES[scale])
    prompts = _with_sources([*shown, *asked], corpus=questions)
    demonstrations = "".join(
        f"{prompt} What matters is {' and '.join(question.evidence) or 'in the sources'}.\n"
        f"Answer: {question.answer}\n\n"
        for prompt, question in zip(prompts, shown, strict=False)
    )
    tasks = [
        Task(
            f"hotpotqa/{number}",
            answer,
            {"demonstrations": demonstrations, "question": prompt},
            question.answer,
        )
        for number, (prompt, question) in enumerate(zip(prompts[len(shown) :], asked, strict=True))
    ]
    return Workload(
        "rag", tasks, lambda task, variables: _final_answer(variables["reply"]) == _plain(task.answer)
    )


def _with_sources(questions: list[Question], corpus: list[Question]) -> list[str]:
    """Retrieval happens here, outside the timing."""
    import bm25s  # Slow to import.

    passages = [f"{passage.title}: {passage.text}" for passage in distinct_passages(corpus)]
    index = bm25s.BM25()
    index.index(bm25s.tokenize(passages, show_progress=False), show_progress=False)
    queries = bm25s.tokenize([question.text for question in questions], show_progress=False)
    hits, _ = index.retrieve(queries, k=min(PASSAGES, len(passages)), show_progress=False)
    return [
        "".join(f"Source: {passages[hit]}\n" for hit in found) + f"Question: {question.text}\nReasoning:"
        for question, found in zip(questions, hits, strict=True)
    ]


def _final_answer(reply: str) -> str:
    return _plain(reply.partition("Answer:")[2].partition("\n")[0])


def _plain(text: str | None) -> str:
    return (text or "").strip(" .").lower()
