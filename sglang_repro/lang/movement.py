"""The paper's code movement: a model decides which constant sentences can go in front of the arguments.

The model only answers yes or no, so no text is lost or made up. The meaning may still change.
"""

import difflib
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile

from sglang_repro.lang.graph import Graph, Node
from sglang_repro.lang.ir import Text
from sglang_repro.lang.primitives import assistant, gen, select, user
from sglang_repro.lang.state import ProgramState
from sglang_repro.protocol import Unsupported

Sentence = list[Node]
Run = Callable[[Callable[[ProgramState], None]], ProgramState]
"""Runs a function as a program, on the model that judges."""

_SENTENCE_END = re.compile(r"\n\s*|(?<=[.!?]) +")

_GUIDE = """\
Each template below has blanks in braces. Say whether the quoted sentence would mean the same if it came \
before all the blanks.

Template: 'Review: {review}\\nRate it from one to five. Use digits only.\\nRating:'
Sentence: 'Use digits only.'
Same meaning: yes

Template: 'Notes: {notes}\\nThe text above was written in haste.\\nSummary:'
Sentence: 'The text above was written in haste.'
Same meaning: no

Template: 'Draft: {draft}\\nEnd of the draft.\\nCorrections:'
Sentence: 'End of the draft.'
Same meaning: no

Template: 'The customer is {name}. Always be polite and brief.\\nGreeting:'
Sentence: 'Always be polite and brief.'
Same meaning: yes

"""


def move_constants(graph: Graph, run: Run) -> tuple[Graph, str, int | None]:
    """The new graph, a diff, and the tokens that the constant prefix gains.

    Text moves only within the stretch that holds the first argument, and so never across a role or a call.
    """
    nodes = graph.nodes
    end = begin = len(list(takewhile(lambda node: node.kind in ("start", "constant", "role"), nodes)))
    while nodes[begin - 1].kind == "constant":
        begin -= 1
    while end < len(nodes) and nodes[end].state == 0 and nodes[end].kind in ("constant", "argument"):
        end += 1
    sentences = _sentences(nodes[begin:end])
    first = next((at for at, sentence in enumerate(sentences) if not _is_constant(sentence)), len(sentences))
    # The last sentence leads into what follows, unless that is the end of a turn.
    last = len(sentences) - (end == len(nodes) or nodes[end].kind != "role")
    template = "".join(map(_spelled, sentences))
    moved = [
        sentence
        for sentence in sentences[first:last]
        if _is_constant(sentence) and _keeps_meaning(template, _spelled(sentence).strip(), run)
    ]
    if not moved:
        return graph, "", 0

    reordered = [*sentences[:first], *map(_closed, moved), *(s for s in sentences[first:] if s not in moved)]
    flat = [node for sentence in reordered for node in sentence]
    improved = replace(graph, nodes=(*nodes[:begin], *flat, *nodes[end:]))
    old, new = [[_spelled(sentence).strip() for sentence in version] for version in (sentences, reordered)]
    diff = "\n".join(difflib.unified_diff(old, new, "before", "after", lineterm="", n=len(sentences)))
    before, after = (_count_tokens(version.constant_prefix, run) for version in (graph, improved))
    return improved, diff, None if before is None or after is None else after - before


def _sentences(nodes: Sequence[Node]) -> list[Sentence]:
    sentences: list[Sentence] = [[]]
    for node in nodes:
        if node.kind != "constant":
            sentences[-1].append(node)
            continue
        text, at = node.content.text, 0
        for boundary in _SENTENCE_END.finditer(text):
            sentences[-1].append(_constant(text[at : boundary.end()]))
            sentences.append([])
            at = boundary.end()
        if text[at:]:
            sentences[-1].append(_constant(text[at:]))
    return [sentence for sentence in sentences if sentence]


def _constant(text: str) -> Node:
    return Node("constant", 0, Text(text))


def _is_constant(sentence: Sentence) -> bool:
    return all(node.kind == "constant" for node in sentence)


def _spelled(sentence: Sentence) -> str:
    return "".join(
        node.content.text if node.kind == "constant" else f"{{{node.content}}}" for node in sentence
    )


def _closed(sentence: Sentence) -> Sentence:
    return sentence if _spelled(sentence)[-1].isspace() else [*sentence, _constant("\n")]


def _judge(question: str, by_chat: bool, s: ProgramState) -> None:
    if by_chat:
        s += user(f"{question} (Reply with yes or no alone.)") + assistant(gen("verdict", 3, temperature=0))
    else:
        s += question + select("verdict", [" no", " yes"])


def _keeps_meaning(template: str, sentence: str, run: Run) -> bool:
    question = f"{_GUIDE}Template: {template!r}\nSentence: {sentence!r}\nSame meaning:"
    return bool(_asked(_judge, question, run)["verdict"].strip().lower().startswith("yes"))


def _measure(text: str, by_chat: bool, s: ProgramState) -> None:
    s += user(text) + assistant(gen("next", 1)) if by_chat else text + gen("next", 1)


def _count_tokens(prefix: str, run: Run) -> int | None:
    """Too high by a constant, which a difference cancels: text goes in front, lest the prompt be empty."""
    tokens: int | None = _asked(_measure, f".\n{prefix}", run).get_meta_info("next")["prompt_tokens"]
    return tokens


def _asked(program: Callable[[str, bool, ProgramState], None], text: str, run: Run) -> ProgramState:
    """Runs the program as plain text, or as a chat where the back end takes nothing else."""
    try:
        return run(partial(program, text, False))
    except Unsupported:
        return run(partial(program, text, True))
