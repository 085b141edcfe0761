"""A prompt as a vendor lays it out, whose template is not public: tools, system prompt, messages.

Each block ends in a negative token that tells its kind. So the blocks can be found in the tokens alone, even
after a fix has moved some.
"""

import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sglang_repro.protocol import Message
from sglang_repro.traffic.requests import Request, blocks_of

TOOL, SYSTEM, USER, ASSISTANT, CALL, RESULT = range(6)
PARTS = ("tools", "system", "messages")
MESSAGES = 2
# A change to one of these spoils Anthropic's cache of the messages.
MESSAGE_SETTINGS = ("tool_choice", "thinking", "output_config.effort")
_DEFAULTS = ("auto", {"type": "auto"}, {"type": "disabled"})


class Block(NamedTuple):
    kind: int
    text: str
    ttl: str | None
    """Set if the block has a breakpoint."""


class Mark(NamedTuple):
    """A breakpoint."""

    part: int
    block: int
    """The index within that part. A negative one counts from the end."""
    is_long: bool = False
    split: int = 0
    """If set, it goes on so many of the block's first tokens, which become a block of their own."""


def vendor_blocks(request: Request, opening: str = "") -> Iterator[Block]:
    """`opening` goes before the first message."""
    for tool in request.tools:
        yield Block(TOOL, tool, blocks_of(tool)[1].get(0))
    kind = SYSTEM
    turns: Sequence[Message] = request.messages or [{"role": "user", "content": request.prompt}]
    for turn in turns:
        if (turn["role"], kind) != ("system", SYSTEM):
            kind = {"assistant": ASSISTANT, "tool": RESULT}.get(turn["role"], USER)
        texts, marks = blocks_of(turn["content"])
        calls = [call["function"] for call in turn.get("tool_calls", ())]
        blocks = [(kind, text) for text in texts] + [(CALL, one["name"] + one["arguments"]) for one in calls]
        for at, (own_kind, text) in enumerate(blocks or [(kind, "")]):
            if kind != SYSTEM:
                text, opening = opening + text, ""
            yield Block(own_kind, text, marks.get(at))


def marks_in(blocks: Sequence[Block]) -> tuple[Mark, ...]:
    """Each is counted from the end of its part, so that it stays in place if a fix restores earlier turns."""
    parts = [min(block.kind, MESSAGES) for block in blocks]
    return tuple(
        Mark(parts[at], -parts[at:].count(parts[at]), block.ttl == "1h")
        for at, block in enumerate(blocks)
        if block.ttl
    )


def message_settings(request: Request) -> str:
    """A few characters that differ where those settings do."""
    given = (request.settings or {}).items()
    own = [(name, value) for name, value in given if name in MESSAGE_SETTINGS and value not in _DEFAULTS]
    return f"{zlib.crc32(ascii(own).encode()) % 4096:x} " if own else ""
