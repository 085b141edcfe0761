"""The record that the reader of every format yields: what one logged request asks of a model."""

import json
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from sglang_repro.protocol import Message


@dataclass(frozen=True)
class Blocks:
    """A prompt that is known by the hashes of its blocks. Tokens past the last block are its own."""

    ids: "array[int]"
    size: int
    tokens: int
    scope: str = ""
    """Equal ids mean equal tokens only within one scope."""


class Content(str):
    """The text of a message or a tool, with the blocks in which it was logged and their breakpoints.

    It equals its plain text, since a breakpoint that moves on changes nothing that a model reads.
    """

    blocks: tuple[str, ...]
    marks: Mapping[int, str]
    """The `ttl` of each breakpoint, by its block. A message's tool calls count on after its texts."""

    @classmethod
    def of(cls, blocks: Sequence[str], marks: Mapping[int, str]) -> str:
        if len(blocks) < 2 and not marks:
            return "".join(blocks)
        content = cls("\n".join(blocks))
        content.blocks, content.marks = tuple(blocks), marks
        return content


def blocks_of(text: str) -> tuple[tuple[str, ...], Mapping[int, str]]:
    return (text.blocks, text.marks) if isinstance(text, Content) else ((text,) * bool(text), {})


@dataclass(slots=True)
class Request:
    """It has `prompt`, `messages` or `blocks`, or else only lengths. Times are in seconds."""

    line: int
    prompt: str = ""
    messages: tuple[Message, ...] = ()
    """In the shapes of OpenAI's chat API."""
    blocks: Blocks | None = None
    output_tokens: int | None = None
    time: float | None = None
    conversation: str | None = None
    tools: tuple[str, ...] = ()
    """Each as JSON text, in the logged order."""
    input_tokens: int | None = None
    cached_tokens: int | None = None
    written_tokens: int | None = None
    long_written_tokens: int | None = None
    """These four are the log's own counts. The last is the part of the cache writes with a longer life."""
    settings: Mapping[str, Any] | None = None
    """The request's parameters that bear on a cache."""
    max_tokens: int | None = None
    duration: float | None = None
    think_time: float | None = None
    """The wait since the previous reply."""
    agent: int = 0
    """Sub-agents count from 1 in their conversation."""
    model: str | None = None
    cache_salt: str | None = None
    tenant: str | None = None
    group: str | None = None
    """Its value of the field by which the log is split."""
    next_tool: str | None = None
    """The tool that its reply calls."""
    is_last: bool = False
    """Whether it ends its conversation."""
    file: str = ""

    id: str | None = None
    parent: str | None = None
    """The id of the request that it continues."""
    trace_id: str | None = None
    """Requests that share one are in one conversation, but a conversation may have many."""
    adds_turns: bool = False
    """It was logged with only its new turns, and the earlier ones have to be put before them."""
    reply: tuple[Message, ...] = ()

    @property
    def has_prompt(self) -> bool:
        return bool(self.prompt or self.messages or self.blocks)

    @property
    def cache(self) -> tuple[str | None, ...]:
        """Requests share KV only if this is equal."""
        return self.model, self.cache_salt, self.blocks.scope if self.blocks else None

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}"


@lru_cache(maxsize=1024)
def parsed_tool(text: str) -> dict[str, Any]:
    tool: dict[str, Any] = json.loads(text)
    return tool
