"""Fills a joined prompt with the KV that its branches have computed already, at other positions."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sglang_repro.protocol import GenerateRequest, ScoreRequest, Unsupported, common_prefix_length
from sglang_repro.runtime.cache.index import PrefixIndex
from sglang_repro.runtime.scheduling.sequence import TokenSequence


class TokenSplice(NamedTuple):
    """From `position` on, a prompt repeats `source[source_from:]`, and may take that KV from the cache."""

    position: int
    source: list[int]
    """The `keys` under which it was cached."""
    source_from: int


@dataclass(frozen=True)
class BranchSplicer:
    splices: list[TokenSplice]
    """In order of position."""

    def next_start(self, position: int) -> int | None:
        return next((one.position for one in self.splices if one.position >= position), None)

    def splice(
        self, sequence: TokenSequence, index: PrefixIndex, copy: Callable[[array[int], int], None]
    ) -> int:
        """Copy what is cached of the branches that it has reached, as far as there is room."""
        before = sequence.computed
        while reached := [one for one in self.splices if one.position <= sequence.computed]:
            keys, shift = reached[-1].source, reached[-1].position - reached[-1].source_from
            begin, end = sequence.computed - shift, min(len(keys), sequence.reusable - shift)
            if end <= begin:
                break
            node = index.acquire(keys, end)
            source = index.slots_of(node)[begin:][: index.available_tokens]
            if source := source[: index.pool.count_whole(source)]:
                copy(source, shift)
            index.release(node)
            if not source:
                break
        return sequence.computed - before


def add_splices(
    request: GenerateRequest | ScoreRequest,
    sequences: Sequence[TokenSequence],
    tokens: list[int],
    encode: Callable[[str], list[int]],
    *,
    can_move_kv: bool,
) -> None:
    """`tokens` are the start of the prompt that all these sequences have."""
    text = request.prompt if isinstance(request, GenerateRequest) else request.context
    if not can_move_kv:
        raise Unsupported("splice_kv needs a model whose only positions are RoPE's, as Llama's are")
    if request.visuals or not isinstance(text, str):
        raise Unsupported("splice_kv needs a prompt of text alone")
    splices = _token_splices(request, text, tokens, encode)
    for sequence in sequences if splices else ():
        sequence.splicer = BranchSplicer(splices)
        for splice in splices:  # Spliced KV is not what these tokens would compute, so it is cached apart.
            sequence.mark(splice.position, splice)


def _token_splices(
    request: GenerateRequest | ScoreRequest, text: str, tokens: list[int], encode: Callable[[str], list[int]]
) -> list[TokenSplice]:
    """A token that spans a seam is not the branch's own, and is left to be computed."""
    found: list[tuple[int, TokenSplice]] = []
    characters_used = tokens_used = 0
    for splice in request.splices:
        if not (0 <= splice.forked_at <= splice.start and characters_used <= splice.start <= splice.end):
            raise ValueError(f"{splice} is out of order")
        if splice.end > len(text):
            raise ValueError(f"{splice} reaches past the prompt's {len(text)} characters")
        characters_used, prefix = splice.end, text[: splice.forked_at]
        branch, joined = encode(prefix + text[splice.start : splice.end]), encode(text[: splice.end])
        own = branch[common_prefix_length(encode(prefix), branch) :]
        count = common_prefix_length(own[::-1], joined[tokens_used:][::-1])
        position, source_from = len(joined) - count, len(branch) - count
        count = common_prefix_length(joined, tokens) - position
        if count <= 0:
            continue
        source = TokenSequence(branch[: source_from + count])
        source.belong_to(request.origin)
        for end, earlier in found:
            if end <= splice.forked_at:
                source.mark(earlier.position, earlier)
        found.append((splice.end, TokenSplice(position, source.keys, source_from)))
        tokens_used = position + count
    return [splice for _, splice in found]
