"""A program's dataflow graph, as the tracer records it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal

from sglang_repro.inputs.reply_layout import Render
from sglang_repro.lang.ir import Pause, RoleBegin, RoleEnd, Text, variable_name
from sglang_repro.lang.transcript import Template, Transcript

StatementKind = Literal["constant", "image", "gen", "select", "pause", "role", "scope"]
"""A node whose content is appended as it is."""
Kind = StatementKind | Literal["start", "argument", "variable", "set", "fork", "branch", "join"]

LABEL_LENGTH = 48


@dataclass(frozen=True, eq=False)
class Node:
    kind: Kind
    state: int
    """Which state it acts on. The program's own is 0; branches and called programs have the others."""
    content: Any = None
    """A statement; the name of an argument or variable; a fork's size; a join's mode."""
    sources: tuple["Node", ...] = ()
    """What it needs from other states. It also follows the node before it in its own."""

    def label(self) -> str:
        match self.content:
            case Text(text):
                return repr(text if len(text) <= LABEL_LENGTH else text[: LABEL_LENGTH - 1] + "…")
            case Pause(seconds):
                return f"pause {seconds:g} s"
            case RoleBegin(role) | RoleEnd(role):
                return f"{role} {'begins' if isinstance(self.content, RoleBegin) else 'ends'}"
            case (str() as name) | (str() as name, _):
                return f"{self.kind} {name}"
        return f"{self.kind} {variable_name(self.content) or ''}".strip()


@dataclass(frozen=True)
class Graph:
    name: str
    nodes: tuple[Node, ...]
    """In the order that the program made them, so each comes after all that it needs."""
    render: Render
    returned: Any = None

    @property
    def constant_prefix(self) -> str:
        """The text that every run starts with. Roles need a back end, for its chat template."""
        return self.constant_start().text()

    def constant_start(self, template: Template | None = None) -> Transcript:
        transcript = Transcript(template or Template(self.render))
        own = (node for node in self.nodes if node.state == 0 and node.kind not in ("start", "scope", "set"))
        for node in takewhile(lambda node: node.kind in ("constant", "role"), own):
            transcript.apply(node.content)
        return transcript

    def edges(self) -> Iterator[tuple[Node, Node]]:
        latest: dict[int, Node] = {}
        for node in self.nodes:
            before = [latest[node.state]] if node.state in latest else []
            yield from ((source, node) for source in dict.fromkeys([*before, *node.sources]))
            latest[node.state] = node

    def to_dot(self) -> str:
        """For Graphviz, as in `dot -Tsvg`."""
        numbers = {node: number for number, node in enumerate(self.nodes)}
        lines = [f"  n{number} [label={_quoted(node.label())}];" for node, number in numbers.items()]
        lines += [f"  n{numbers[source]} -> n{numbers[node]};" for source, node in self.edges()]
        return "\n".join([f"digraph {_quoted(self.name)} {{", *lines, "}\n"])


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
