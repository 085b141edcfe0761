"""Prompts for requests that have no text, or too much. They share what the logged ones shared."""

import zlib
from array import array
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sglang_repro.traffic.layout.synthetic_text import WORDS, token_estimate
from sglang_repro.traffic.requests import Blocks, Request

TEXT_BLOCK = 8
# The 4,096 earliest that are one token after a space in all the tokenizers of GPT-2, Pythia and SmolLM2.
_SINGLE_TOKENS = Path(__file__).with_name("single_tokens.txt").read_text("ascii").split()
_SPELLING = [f" {word}" for word in dict.fromkeys([*WORDS, *_SINGLE_TOKENS])]


def block_of_each(blocks: Blocks, places: NDArray[np.int64]) -> NDArray[np.int64]:
    """The index of the block at each of these places. All past the last block count as one more."""
    return np.minimum(places // blocks.size, len(blocks.ids))


def token_ids(blocks: Blocks, own: int, shrink: int = 1, vocabulary: int = len(_SPELLING)) -> tuple[int, ...]:
    """Every `shrink`th token. `own` numbers the request, and makes what follows the last block its alone.

    Prompts part only where a block starts, so that token is any of the vocabulary, lest two agree by chance.
    The rest are among the first few, which are the commonest words.
    """
    scope = np.uint64(zlib.crc32(ascii(blocks.scope).encode()))
    ids = np.append(scope, np.asarray(blocks.ids).view(np.uint64))
    # Each hash takes in all before it, since `shrink` may step over a block.
    chained = np.cumsum(_mixed(_mixed(ids) + np.arange(len(ids), dtype=np.uint64)))
    hashes = np.append(chained[1:], chained[-1] // 2 + np.uint64(own))
    places = np.arange(0, blocks.tokens, shrink)
    block = block_of_each(blocks, places)
    common = _mixed(_mixed(hashes)[block] + places.view(np.uint64)) % len(WORDS)
    return tuple(np.where(np.diff(block, prepend=-1), (hashes % vocabulary)[block], common).tolist())


def _mixed(values: NDArray[Any]) -> NDArray[Any]:
    """SplitMix64's last step."""
    for shift, odd in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> shift)) * np.uint64(odd)
    values ^= values >> 31
    return values


def as_words(ids: tuple[int, ...]) -> str:
    return "".join([_SPELLING[number] for number in ids])


def as_blocks(request: Request) -> Blocks:
    """Text is hashed at four characters a token, and a bare length has no block at all."""
    if request.blocks or not request.has_prompt:
        return request.blocks or Blocks(array("q"), 1, request.input_tokens or 1)
    text, step = plain_text(request), 4 * TEXT_BLOCK
    ids, running = array("q"), 0
    for start in range(0, len(text), step):
        ids.append(running := zlib.crc32(text[start : start + step].encode(errors="replace"), running))
    return Blocks(ids, TEXT_BLOCK, token_estimate(text))


def plain_text(request: Request) -> str:
    """About what a chat template makes of it."""
    turns = [f"{turn['role']}: {turn['content']}{turn.get('tool_calls', '')}\n" for turn in request.messages]
    first = bool(turns) and request.messages[0]["role"] == "system"
    return request.prompt or "".join([*turns[:first], *request.tools, *turns[first:]])
