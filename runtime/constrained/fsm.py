"""The paper's compressed finite-state machine, over the bytes of UTF-8."""

import json
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sglang_repro.runtime.constrained.determinise import determinise
from sglang_repro.runtime.constrained.worker import Worker

START, DEAD = 0, -1


class Edge(NamedTuple):
    source: int
    choices: bytes
    """It is taken on any one of these bytes."""
    forced: bytes
    """What must follow that byte."""
    target: int


class CompressedFSM:
    """A state is singular if the text cannot end there and can go on in just one way. A run of such states
    folds into the edge before it, and the engine takes that whole edge in one forward pass.
    """

    def __init__(
        self, regex: str, alphabet: Iterable[int] = range(256), *, _worker: Worker | None = None
    ) -> None:
        targets, accepting = (_worker or Worker()).run("regex", determinise, regex)
        rows = np.frombuffer(targets, np.int16).reshape(-1, 256)
        # DEAD indexes the last row, which leads only to itself.
        self.table: NDArray[np.int16] = np.pad(rows, [(0, 1), (0, 0)], constant_values=DEAD)
        self.accepting = [*accepting, False]
        self.table[:, sorted(set(range(256)).difference(alphabet))] = DEAD
        self._drop_dead_ends()
        self._ways: list[int] = (self.table != DEAD).sum(axis=1).tolist()
        self._first_way: list[int] = (self.table != DEAD).argmax(axis=1).tolist()

    def walk(self, state: int, data: bytes) -> int:
        for byte in data:
            state = self.table.item(state, byte)
        return state

    def is_final(self, state: int) -> bool:
        return self.accepting[state] and not self._ways[state]

    def forced(self, state: int) -> bytes:
        run = bytearray()
        while self._ways[state] == 1 and not self.accepting[state]:
            run.append(self._first_way[state])
            state = self.table.item(state, run[-1])
        return bytes(run)

    def edges(self) -> list[Edge]:
        """Between the start and the states at which the model has a choice."""
        edges, states = [], [START]
        for state in states:
            by_target: defaultdict[int, list[int]] = defaultdict(list)
            for byte in np.flatnonzero(self.table[state] != DEAD).tolist():
                by_target[self.table.item(state, byte)].append(byte)
            for following, choices in by_target.items():
                run = self.forced(following)
                edges.append(Edge(state, bytes(choices), run, self.walk(following, run)))
                if edges[-1].target not in states:
                    states.append(edges[-1].target)
        return edges

    def to_dot(self) -> str:
        """For Graphviz, as in `dot -Tsvg`."""
        edges = self.edges()
        ends = [state for state in sorted({START, *(edge.target for edge in edges)}) if self.accepting[state]]
        lines = [f"  {state} [shape=doublecircle];" for state in ends]
        lines += [
            f"  {e.source} -> {e.target} [label={json.dumps(_label(e), ensure_ascii=False)}];" for e in edges
        ]
        return "\n".join(["digraph {", "  rankdir=LR;", "  node [shape=circle];", *lines, "}\n"])

    def _drop_dead_ends(self) -> None:
        sources: defaultdict[int, list[int]] = defaultdict(list)
        for state, row in enumerate(self.table.tolist()):
            for target in set(row):
                sources[target].append(state)
        alive = np.array(self.accepting)
        reached = np.flatnonzero(alive).tolist()
        for state in reached:
            found = [source for source in sources[state] if not alive[source]]
            alive[found] = True
            reached += found
        if not alive[START]:
            raise ValueError("the regex matches no text that the model's tokens can spell")
        self.table[~alive[self.table]] = DEAD


def _label(edge: Edge) -> str:
    if len(edge.choices) == 1:
        return _shown(edge.choices + edge.forced)
    runs = [[byte for _, byte in run] for _, run in groupby(enumerate(edge.choices), lambda x: x[1] - x[0])]
    spans = (_shown(bytes(run[:1])) + (f"-{_shown(bytes(run[-1:]))}" if run[1:] else "") for run in runs)
    return f"[{''.join(spans)}]{_shown(edge.forced)}"


def _shown(data: bytes) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in data.decode(errors="backslashreplace"))
