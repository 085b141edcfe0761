"""A cache that keeps a prefix only where a request marks a block, and the search for where to mark."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple, Self

import numpy as np

from sglang_repro.traffic.engines.rules import READ, Call, Remedy, Rules, Served, branch_at, cost_of
from sglang_repro.traffic.layout.prefix_tree import Branch, PrefixTree
from sglang_repro.traffic.layout.vendor_blocks import CALL, MESSAGES, PARTS, SYSTEM, TOOL, Mark

MOST_MARKS = 4
# A plan is sought on the first so many requests, and then counted on all.
SAMPLE = 1000
LEAST_GAIN = 0.005
"""What a breakpoint must save, as a share of the cost."""
LEAST_SPLIT = 256
"""The fewest tokens that are worth a block of their own."""

Plan = tuple[Mark, ...]


class BlockEnds(NamedTuple):
    """Where a prompt's blocks end."""

    call: Call
    path: list[Branch]
    ends: list[int]
    positions: list[int]
    """A run of tool calls is one position, and so is a run of results."""
    parts: list[int]

    @classmethod
    def of(cls, tree: PrefixTree, call: Call) -> "BlockEnds":
        tokens = tree[call.number]
        kinds = ~tokens[last := np.flatnonzero(tokens < 0)]
        parts = np.maximum.accumulate(np.minimum(kinds, MESSAGES))
        positions = np.cumsum((kinds < CALL) | (np.diff(kinds, prepend=-1) != 0))
        return cls(call, tree.path(call.number), (last + 1).tolist(), positions.tolist(), parts.tolist())

    def part(self, part: int) -> range:
        return range(bisect_left(self.parts, part), bisect_right(self.parts, part))

    def start(self, block: int) -> int:
        return self.ends[block - 1] if block else 0

    def mark_on(self, block: int, split: int = 0) -> Mark:
        return Mark(self.parts[block], block - self.part(self.parts[block]).start, split=split)


@dataclass(frozen=True)
class Breakpoints(Rules):
    limit: str = "only at breakpoints"
    lookback: float = math.inf
    """How many positions are tried for an entry, from each breakpoint back."""
    first_marked: int = TOOL
    """The first part whose blocks can be marked."""
    markers: tuple[str, ...] = ()
    """The JSON that marks a block: for the usual life, and for the long one."""
    plan_needs: tuple[str, ...] = ()
    plan: Plan | None = None
    """Breakpoints to use in place of the logged ones."""

    def logged_marks(self, call: Call) -> Plan:
        return call.marks

    def serve(self, tree: PrefixTree, calls: Sequence[Call]) -> Served:
        return self._serve(tree, (BlockEnds.of(tree, call) for call in calls))

    def remedies(self, tree: PrefixTree, calls: Sequence[Call]) -> Iterator[Remedy]:
        yield from super().remedies(tree, calls)
        sample = [BlockEnds.of(tree, call) for call in calls[:SAMPLE]]
        plan = self._best_plan(tree, sample)
        planned = replace(self, plan=plan, all_live_long=False)
        read, planned_read = (rules._serve(tree, sample)[:, READ].sum() for rules in (self, planned))
        summary = "The breakpoints are not where the shared text ends"
        if not self._has_marks(calls):
            summary = "No block has a breakpoint, so nothing is cached"
        elif planned_read <= read:
            summary = "The breakpoints pay for writes, or for a long life, that reads do not repay"
        elif replace(self, lookback=math.inf)._cost(tree, sample) < 0.9 * self._cost(tree, sample):
            summary = f"The last entry lies past a breakpoint's lookback of {self.lookback} blocks"
        advice = "put the breakpoints on just these blocks" if plan else "remove the breakpoints"
        places = [f"{_place(mark)}: {self.markers[mark.is_long]}" for mark in plan]
        yield Remedy("breakpoints", summary, advice, planned, (*places, *self.plan_needs))

    def lasting(self, tree: PrefixTree, calls: Sequence[Call]) -> Self:
        """For a log without breakpoints, it also adds those that would pay if nothing expired."""
        lasting = super().lasting(tree, calls)
        if self._has_marks(calls):
            return lasting
        sample = [BlockEnds.of(tree, call) for call in calls[:SAMPLE]]
        marked = replace(lasting, plan=lasting._best_plan(tree, sample))
        expires = replace(self, plan=marked.plan)._cost(tree, sample) > marked._cost(tree, sample)
        return marked if expires else lasting

    def _has_marks(self, calls: Sequence[Call]) -> bool:
        return any(map(self.logged_marks, calls)) if self.plan is None else bool(self.plan)

    def _serve(self, tree: PrefixTree, prompts: Iterable[BlockEnds]) -> Served:
        entries: dict[tuple[Branch, int], tuple[float, float]] = {}
        rows = []
        for prompt in prompts:
            call, path, ends, positions, _ = prompt
            now, marked = call.request.time or 0, self._marked(prompt)
            read, shared = 0, bisect_right(ends, tree.hits[call.number])
            for own in marked:
                block = bisect_left(ends, own)
                first = bisect_right(positions, positions[block] - self.lookback)
                for end in (own, *reversed(ends[first : min(block, shared)])):
                    used, life_s = entries.get(key := (branch_at(path, end), end), (-math.inf, 0))
                    if now - used <= life_s:
                        read, entries[key] = max(read, end), (now, life_s)
                        break
            for end, is_long in marked.items():
                used, life_s = entries.get(key := (branch_at(path, end), end), (-math.inf, 0))
                entries[key] = now, life_s if now - used <= life_s else self.life_s(is_long)
            long = max((end for end, is_long in marked.items() if is_long), default=0)
            rows.append((tree.lengths[call.number], read, long, max(marked, default=0)))
        return np.array(rows, float)

    def _marked(self, prompt: BlockEnds) -> dict[int, bool]:
        """Where the marked prefixes end that are long enough, each with whether its entry lives long."""
        marked = {}
        for part, at, is_long, split in self.logged_marks(prompt.call) if self.plan is None else self.plan:
            if -len(blocks := prompt.part(part)) <= at < len(blocks):
                whole = prompt.ends[blocks[at]]
                end = min(whole, prompt.start(blocks[at]) + split) if split else whole
                if end * prompt.call.scale >= self.minimum:
                    marked[end] = is_long or self.all_live_long
        return marked

    def _cost(self, tree: PrefixTree, sample: Sequence[BlockEnds]) -> float:
        return float(cost_of(self._serve(tree, sample), self.relative_prices).sum())

    def _best_plan(self, tree: PrefixTree, sample: Sequence[BlockEnds]) -> Plan:
        """Adds or drops one candidate at a time, while that pays."""

        @cache
        def cost(plan: Plan) -> float:
            own = replace(self, plan=plan, all_live_long=False)._cost(tree, sample)
            return own * (1 + LEAST_GAIN * len(plan))

        def with_lives(marks: frozenset[Mark]) -> Plan:
            """Long-lived marks must come first."""
            ordered = sorted(marks, key=lambda mark: (mark.part, mark.block < 0, mark.block, not mark.split))
            longs = range(len(marks) + 1 if self.long_life else 1)
            return min(
                (tuple(m._replace(is_long=at < n) for at, m in enumerate(ordered)) for n in longs), key=cost
            )

        best, candidates = frozenset[Mark](), self._candidates(tree, sample)
        while True:
            near = (best - one if one <= best else best | one for one in candidates)
            allowed = [best, *(marks for marks in near if len(marks) <= MOST_MARKS)]
            if (found := min(allowed, key=lambda marks: cost(with_lives(marks)))) == best:
                return with_lives(best)
            best = found

    def _candidates(self, tree: PrefixTree, sample: Sequence[BlockEnds]) -> list[frozenset[Mark]]:
        """Where shared text ends: at a fixed block, or near the end with more marks in reach before it."""
        fixed, inside, from_end = Counter[Mark](), Counter[Mark](), Counter[int]()
        for prompt in sample:
            shared = max((branch.end for branch in prompt.path if branch.requests > 1), default=0)
            from_end[bisect_right(prompt.ends, shared) - 1 - len(prompt.ends)] += shared
            if (block := bisect_right(prompt.ends, tree.hits[prompt.call.number]) - 1) >= 0:
                fixed[prompt.mark_on(block)] += prompt.ends[block]
            for end in (branch.end for branch in prompt.path if branch.end <= shared):
                block = min(bisect_right(prompt.ends, end), len(prompt.ends) - 1)
                if end < prompt.ends[block] and (split := end - prompt.start(block)) >= LEAST_SPLIT:
                    inside[prompt.mark_on(block, split)] += end
        common = fixed.most_common(3) + inside.most_common(1)
        singles = [Mark(TOOL, -1), Mark(SYSTEM, -1), *(mark for mark, _ in common)]
        step, most = (int(self.lookback), MOST_MARKS) if self.lookback < math.inf else (0, 1)
        return [frozenset([mark]) for mark in singles if mark.part >= self.first_marked] + [
            frozenset(Mark(MESSAGES, last - step * back) for back in range(count))
            for last in dict.fromkeys([-1, *(last for last, _ in from_end.most_common(2))])
            for count in range(1, most + 1)
        ]


def _place(mark: Mark) -> str:
    if mark.split:
        return f"the first {mark.split:,} tokens of {_place(mark._replace(split=0))}, as a block of their own"
    if mark.block == -1:
        return f"the last {'content ' * (mark.part == MESSAGES)}block of {PARTS[mark.part]}"
    if mark.part != MESSAGES:
        return f"{PARTS[mark.part]}[{mark.block}]"
    where = f"{-mark.block} from the end" if mark.block < 0 else f"{mark.block + 1} from the start"
    return f"content block {where} of messages"
