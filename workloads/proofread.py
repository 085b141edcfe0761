"""Corrects synthetic typing errors in a Wikipedia passage. The answer mostly copies, and ends by itself."""

import random

import sglang_repro as sgl
from sglang_repro.harness.data.sources import DataSource
from sglang_repro.harness.data.workload import Task, Workload, take
from sglang_repro.lang.state import ProgramState
from sglang_repro.workloads.sources.hotpotqa import distinct_passages, load_questions

SIZES = {"small": 8, "paper": 64}
SHOTS, MOST_WORDS, TYPO_EVERY = 2, 90, 15


@sgl.function
def correct(s: ProgramState, examples: list[tuple[str, str]], passage: str) -> None:
    s += sgl.system("Reply with the user's text, with its spelling corrected and nothing else changed.")
    for wrong, right in examples:
        s += sgl.user(wrong)
        s += sgl.assistant(right)
    s += sgl.user(passage)
    s += sgl.assistant(sgl.gen("text", max_tokens=4 * MOST_WORDS, temperature=0))


def build(data: DataSource, scale: str, size: int | None) -> Workload:
    texts = [
        one.text for one in distinct_passages(load_questions(data)) if len(one.text.split()) <= MOST_WORDS
    ]
    rng = random.Random(0)
    examples = [(_with_typos(text, rng), text) for text in texts[:SHOTS]]
    tasks = [
        Task(f"passage/{number}", correct, {"examples": examples, "passage": _with_typos(text, rng)}, text)
        for number, text in enumerate(take(texts[SHOTS:], size, SIZES[scale]))
    ]
    return Workload("proofread", tasks, lambda task, variables: variables["text"].strip() == task.answer)


def _with_typos(text: str, rng: random.Random) -> str:
    words = text.split(" ")
    plain = [at for at, word in enumerate(words) if len(word) > 3 and word.isalpha() and word.islower()]
    for at in rng.sample(plain, min(len(plain), 1 + len(words) // TYPO_EVERY)):
        word = words[at]
        words[at] = word[0] + word[2] + word[1] + word[3:]
    return " ".join(words)
