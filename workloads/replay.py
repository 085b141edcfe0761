"""The program that replays one logged conversation, and what it needs of each request."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import sglang_repro as sgl
from sglang_repro.inputs.tool_layout import ToolLayout
from sglang_repro.lang.state import ProgramState
from sglang_repro.protocol import (
    Backend,
    ContextLengthExceeded,
    GenerateRequest,
    Message,
    Origin,
    SamplingParams,
    resolve,
)
from sglang_repro.traffic.layout.synthetic_prompts import as_words, token_ids
from sglang_repro.traffic.requests import Blocks, blocks_of, parsed_tool

REPLY = {"role": "assistant", "content": ""}


class SyntheticPrompt(NamedTuple):
    """The arguments of `token_ids`. The tokens are made only for the length of their call."""

    blocks: Blocks
    own: int
    shrink: int


class Turn(NamedTuple):
    prompt: str | tuple[Message, ...] | SyntheticPrompt
    output_tokens: int
    cap: int | None = None
    """If set, the length is unknown: a model may write up to this, and only the simulator `output_tokens`."""
    tools: tuple[str, ...] = ()
    next_tool: str | None = None
    cache_salt: str | None = None
    think_s: float = 0
    due_s: float = 0
    """Counted from its agent's start. The turn waits for this and for `think_s`."""


class SubAgent(NamedTuple):
    after: int
    """How many of its parent's turns are over when its clock starts."""
    turns: Sequence[Turn]


class GuessedConversation(NamedTuple):
    """For a turn that is a program of its own: the conversation that it seems to belong to."""

    name: str
    turn: int
    is_last: bool


@sgl.function
def replay_conversation(
    s: ProgramState,
    turns: Sequence[Turn],
    sub_agents: Sequence[SubAgent] = (),
    chat: GuessedConversation | None = None,
) -> None:
    """Sends each prompt whole, since a logged prompt holds the logged replies and not this system's."""
    clock, started_at = s.backend.clock, s.backend.clock.now()
    running = []
    for number in range(len(turns) + 1):
        for name, agent in enumerate(sub_agents, 1):
            if agent.after == number:
                running.append(done := Future[None]())
                clock.start([partial(_run_beside, s.fork(1)[0], f"agent_{name}_", agent.turns, done)])
        if number < len(turns):
            s[f"reply_{number + 1}"] = _send(s, turns[number], started_at, chat)
    for done in running:
        clock.wait(done)
        done.result()
    if chat and chat.is_last:
        s.backend.end_program(chat.name)


def _run_beside(s: ProgramState, name: str, turns: Sequence[Turn], done: Future[None]) -> None:
    started_at = s.backend.clock.now()
    try:
        for number, turn in enumerate(turns, 1):
            s[f"{name}reply_{number}"] = _send(s, turn, started_at, None)
    except BaseException as error:  # The parent raises it.
        resolve(done, error)
    resolve(done, None)


def _send(s: ProgramState, turn: Turn, started_at: float, chat: GuessedConversation | None) -> str:
    if (wait := max(turn.think_s, started_at + turn.due_s - s.backend.clock.now())) > 0:
        s += sgl.pause(wait)
        s.sync()
    hints = {"tool": turn.next_tool} if turn.next_tool else {}
    program, number = (chat.name, chat.turn) if chat else (None, 0)
    origin = Origin(program, number, hints=hints, cache_salt=turn.cache_salt)
    try:
        return s.send(_request(turn, origin, s.backend)).text
    except ContextLengthExceeded as error:
        error.args = (f"{error}; workload.shrink=N replays a log at 1/N of its lengths",)
        raise


def _request(turn: Turn, origin: Origin, backend: Backend) -> GenerateRequest:
    is_simulated = getattr(backend, "is_simulated", False)
    if turn.cap is None or is_simulated:
        sampling = SamplingParams(turn.output_tokens, temperature=0, ignore_eos=True)
    else:
        sampling = SamplingParams(turn.cap, temperature=0)
    request = partial(
        GenerateRequest, sampling=sampling, origin=origin, as_much_as_fits=not sampling.ignore_eos
    )
    if isinstance(turn.prompt, str):
        return request(turn.prompt)
    if isinstance(turn.prompt, SyntheticPrompt):
        # Real systems all get words, since some take no ids. The simulator would only wait for the tokenizer.
        if is_simulated and (vocabulary := getattr(backend, "vocabulary", None)):
            return request(token_ids(*turn.prompt, vocabulary))
        return request(as_words(token_ids(*turn.prompt)))
    tools = tuple(map(parsed_tool, turn.tools))
    messages = [{**one, "content": str(one["content"])} for one in turn.prompt]
    prompt = backend.render_chat(ToolLayout().arrange(messages, tools), add_generation_prompt=True)
    if getattr(backend, "takes_cache_control", False):
        tools = tuple(parsed_tool(text) | _control(blocks_of(text)[1].get(0)) for text in turn.tools)
        messages = [block for one in turn.prompt for block in _in_blocks(one)]
    return request(prompt, messages=(*messages, REPLY), tools=tools, add_special_tokens=False)


def _in_blocks(message: Message) -> Iterator[dict[str, Any]]:
    """A message for each of its blocks, with the breakpoint that the log has there."""
    texts, marks = blocks_of(message["content"])
    blocks: list[dict[str, Any]] = [{"content": text} for text in texts]
    blocks += [{"tool_calls": [call]} for call in message.get("tool_calls", ())]
    rest = {key: value for key, value in message.items() if key != "tool_calls"} | {"content": ""}
    return (rest | block | _control(marks.get(at)) for at, block in enumerate(blocks or [{}]))


def _control(ttl: str | None) -> dict[str, Any]:
    return {"cache_control": {"type": "ephemeral"} | ({"ttl": ttl} if ttl == "1h" else {})} if ttl else {}
