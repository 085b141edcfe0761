"""Finds the tokens of a joined prompt that its branches have computed already, at other positions."""

from collections.abc import Callable

from sglang_repro.protocol import GenerateRequest, ScoreRequest, common_prefix_length
from sglang_repro.runtime.scheduling.sequence import TokenSequence, TokenSplice


def token_splices(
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
                source.splice(earlier)
        found.append((splice.end, TokenSplice(position, source.keys, source_from)))
        tokens_used = position + count
    return [splice for _, splice in found]
