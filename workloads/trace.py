"""Replays a log: a program for each conversation, which sends its logged prompts in order."""

import hashlib
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, pairwise
from pathlib import Path
from typing import Any

from sglang_repro.harness.data.sources import DataSource
from sglang_repro.harness.data.workload import Task, Workload, name_in_pass, take
from sglang_repro.protocol import Message, require_flag, require_integer
from sglang_repro.results.cells import grouped
from sglang_repro.traffic.layout.synthetic_prompts import as_blocks, plain_text
from sglang_repro.traffic.layout.synthetic_text import token_estimate
from sglang_repro.traffic.progress import with_progress
from sglang_repro.traffic.read.conversations import guess_by_blocks
from sglang_repro.traffic.read.summary import TokenCheck, plural
from sglang_repro.traffic.read.trace import Trace
from sglang_repro.traffic.requests import Content, Request
from sglang_repro.workloads.replay import (
    GuessedConversation,
    SubAgent,
    SyntheticPrompt,
    Turn,
    replay_conversation,
)


def build(
    data: DataSource,
    path: str | Sequence[str],
    size: int | None,
    fields: Mapping[str, str | None] | None,
    since: float | None,
    until: float | None,
    sample: float,
    seed: int,
    output_tokens: int,
    timed: bool,
    speed: float,
    keep_text: bool,
    think: bool | None = None,
    shrink: int = 1,
    time_unit: str | None = None,
    block_size: int | None = None,
) -> Workload:
    think = timed if think is None else think
    for name, flag in (("timed", timed), ("think", think), ("keep_text", keep_text)):
        require_flag(f"workload.{name}", flag)
    require_integer("workload.output_tokens", output_tokens, 1)
    require_integer("workload.shrink", shrink, 1)
    if not isinstance(speed, int | float) or not speed > 0:
        raise ValueError(f"workload.speed must be above 0, not {speed}")
    data.origin = "local"
    is_list = isinstance(path, Iterable) and not isinstance(path, str)
    paths = [Path(str(one)) for one in (path if is_list else [path])]
    trace = Trace(paths, fields or {}, since, until, sample, seed, time_unit, block_size)
    print("\n".join(trace.summary.lines()), file=sys.stderr)
    if timed or think:
        trace.summary.require_unit("a replay at the log's pace", "time", "think_time")

    planner = Planner(output_tokens, shrink, speed, think, timed, trace.summary.has_several_caches)
    planned = [(number, one[0].time, planner.task(one)) for number, one in conversations_in(trace, size)]
    planned = take(sorted(planned, key=lambda one: one[0]), size, None)
    print(f"  The longest call has about {planner.longest // shrink:,} tokens.", file=sys.stderr)
    data.warnings += [*trace.summary.warnings(), *planner.warnings()]
    tasks, starts = [task for _, _, task in planned], [start or 0 for _, start, _ in planned]
    if planner.kinds.keys() == {"blocks"} and planner.kinds.total() == len(tasks):
        tasks = list(_in_guessed_conversations(tasks))
    return Workload(
        "trace",
        tasks,
        stand_in=planner.stand_in(),
        offsets=[(start - starts[0]) / speed for start in starts] if timed else (),
        needs=frozenset(["ignore_eos"]),
        is_private=not keep_text,
    )


def conversations_in(trace: Trace, size: int | None) -> Iterator[tuple[int, list[Request]]]:
    """The first `size`, each with its number, as they end. Equal messages and tools are kept once."""
    running: dict[str | None, tuple[int, list[Request]]] = {}
    started = 0
    kept: dict[object, Any] = {}

    def once(turn: Message) -> Message:
        if isinstance(turn["content"], Content):  # Its marks are this request's own.
            return turn
        key = (turn["role"], turn["content"]) if len(turn) == 2 else str(turn)
        return kept.setdefault(key, turn)  # type: ignore[no-any-return]

    for request in with_progress(trace, "Planning"):
        if request.conversation not in running and (size is None or started < size):
            running[request.conversation], started = (started, []), started + 1
        if request.conversation in running:
            request.messages = tuple(map(once, request.messages))
            request.tools = tuple(t if isinstance(t, Content) else sys.intern(t) for t in request.tools)
            running[request.conversation][1].append(request)
            if request.is_last:
                yield running.pop(request.conversation)


@dataclass
class Planner:
    """Turns a conversation's requests into a program's arguments. Nothing of the file's layout is in them."""

    output_tokens: int = 64
    shrink: int = 1
    speed: float = 1
    think: bool = False
    timed: bool = False
    is_salted: bool = False
    """The log has several models or salts, which the system must keep apart."""
    _numbers: Iterator[int] = field(default_factory=count)
    kinds: Counter[str] = field(default_factory=Counter)
    """How many of the requests had text, blocks, or only lengths."""
    longest: int = 0
    """In tokens, of a prompt and its reply as they were logged. Text is estimated."""
    _capped: int = 0
    _check: TokenCheck = field(default_factory=lambda: TokenCheck(is_estimate=True))

    def warnings(self) -> list[str]:
        capped = f"{plural(self._capped, 'request')}: only max_tokens is logged, so systems may stop sooner"
        return self._check.warnings() + [capped] * bool(self._capped)

    def stand_in(self) -> str | None:
        if self.shrink > 1:
            return f"made-up prompts with the log's sharing, scaled down to 1/{self.shrink} of every length"
        if self.kinds["blocks"]:
            return "words made up from each block's hash"
        return "made-up words of the logged lengths, which share no prefix" if self.kinds["lengths"] else None

    def task(self, requests: Sequence[Request]) -> Task:
        longest = max(map(self._note, requests))
        self.longest = max(self.longest, longest)
        own, *others = grouped(requests, lambda request: request.agent).values()
        arguments: dict[str, Any] = {"turns": self._turns(own)}
        if others:
            arguments["sub_agents"] = [self._sub_agent(own, other) for other in others]
        tenant = requests[0].tenant and f"tenant-{requests[0].tenant}"
        name = f"conversation/{requests[0].conversation}"
        return Task(
            name, replay_conversation, arguments, tenant=tenant, longest_call=-(-longest // self.shrink)
        )

    def _note(self, request: Request) -> int:
        """Returns the tokens of its prompt and its reply."""
        if self.timed and request.time is None:
            raise ValueError(f"{request.place}: workload.timed=true needs each request's time")
        kind = "blocks" if request.blocks else "text" if request.has_prompt else "lengths"
        self.kinds[kind] += 1
        self._capped += (
            kind == "text" and self.shrink == 1 and request.output_tokens is None and bool(request.max_tokens)
        )
        tokens = token_estimate(plain_text(request)) if kind == "text" else as_blocks(request).tokens
        if kind == "text" and request.input_tokens:
            self._check.add(tokens, request.input_tokens)
        return tokens + (request.output_tokens or 0)

    def _sub_agent(self, parent: Sequence[Request], requests: Sequence[Request]) -> SubAgent:
        """It starts from the last reply that its parent had by then."""
        start = requests[0].time or 0
        ends = [end for one in parent if (end := (one.time or 0) + (one.duration or 0)) <= start]
        first, *rest = self._turns(requests)
        wait = (start - (ends[-1] if ends else parent[0].time or 0)) / self.speed * self.think
        return SubAgent(len(ends), [first._replace(think_s=wait), *rest])

    def _turns(self, requests: Sequence[Request]) -> list[Turn]:
        turns = [self._turn(one, after) for one, after in zip(requests, [*requests[1:], None], strict=True)]
        for number, (before, request) in enumerate(pairwise(requests) if self.think or self.timed else (), 1):
            think_s = request.think_time
            if think_s is None and request.time is not None and before.time is not None:
                if before.duration is None:  # Then only the time at which it was sent is known.
                    due_s = request.time - (requests[0].time or 0)
                    turns[number] = turns[number]._replace(due_s=due_s / self.speed)
                    continue
                think_s = max(0, request.time - before.time - before.duration)
            turns[number] = turns[number]._replace(think_s=(think_s or 0) / self.speed * self.think)
        return turns

    def _turn(self, request: Request, after: Request | None) -> Turn:
        length, cap = request.output_tokens, None
        if length is None:
            cap = request.max_tokens
            length = min(self.output_tokens, cap or self.output_tokens)
        salt = _salt(request) if self.is_salted else None
        next_tool = request.next_tool or (_last_tool(after.messages) if after else None)
        if self.shrink == 1 and (text := request.prompt or request.messages):
            return Turn(text, length or 1, cap or None, request.tools, next_tool, salt)
        blocks = as_blocks(request)
        synthetic = SyntheticPrompt(
            replace(blocks, scope=blocks.scope + (salt or "")), next(self._numbers), self.shrink
        )
        return Turn(synthetic, round(length / self.shrink) or 1, next_tool=next_tool)


def _last_tool(messages: Sequence[Message]) -> str | None:
    calls = next((turn.get("tool_calls") for turn in reversed(messages) if turn["role"] == "assistant"), None)
    return calls[0]["function"]["name"] if calls else None


def _salt(request: Request) -> str:
    """It goes to the system, and into no result."""
    return hashlib.sha256(ascii((request.model, request.cache_salt)).encode()).hexdigest()[:8]


class _GuessedTurn(Task):
    def in_pass(self, earlier: int) -> Task:
        """Passes may overlap, and a policy must not take theirs for one conversation."""
        chat = self.arguments["chat"]
        own = chat._replace(name=name_in_pass(chat.name, earlier))
        return replace(super().in_pass(earlier), arguments={**self.arguments, "chat": own})


def _in_guessed_conversations(tasks: Sequence[Task]) -> Iterator[Task]:
    """A guess must not hold a request back, so it only tells the system whose turn each is."""
    firsts = guess_by_blocks([task.arguments["turns"][0].prompt.blocks for task in tasks])
    lengths, turns = Counter(firsts), Counter[int]()
    for task, first in zip(tasks, firsts, strict=True):
        turns[first] += 1
        chat = GuessedConversation(f"chat/{first}", turns[first] - 1, turns[first] == lengths[first])
        yield replace(_GuessedTurn(**vars(task)), arguments={**task.arguments, "chat": chat})
