"""API speculative execution: cuts the answers of several calls from the text of one.

A call is left to run past its stop. If the program's next prompt is the old one plus a part of that
surplus, the model has already written what it would write now, and the input need not be paid for again.
That holds only if a fresh call would see the same tokens, so every doubt ends in a new call.
"""

from dataclasses import replace
from typing import Literal

from sglang_repro.protocol import GenerateRequest, Generation, SamplingParams, Surplus, Usage
from sglang_repro.runtime.requests.stops import StopScanner


def applies_to(request: GenerateRequest) -> bool:
    """A constraint ends at its own end. Log-probabilities, penalties and thinking belong to one call."""
    return (
        request.lookahead > 0
        and not (request.sampling.is_constrained or request.sampling.extras())
        and not (request.logprobs or request.visuals or request.origin.namespace or request.reasoning_parser)
    )


def is_worth_trying(prompt: str, sampling: SamplingParams) -> bool:
    """After a trailing space, the answer merges with it when the next prompt is tokenised."""
    return bool(sampling.stop) and not prompt.endswith(" ")


def widened(sampling: SamplingParams, lookahead: int) -> SamplingParams:
    return replace(sampling, stop=(), max_new_tokens=sampling.max_new_tokens + lookahead)


def answer_from(surplus: Surplus, prompt: str, sampling: SamplingParams) -> Generation | None:
    """What a call with this prompt would return, or None if the surplus cannot tell."""
    start = len(prompt) - len(surplus.prompt)
    same_settings = (
        replace(surplus.sampling, stop=sampling.stop, max_new_tokens=sampling.max_new_tokens) == sampling
    )
    if start < 0 or not same_settings or not (surplus.prompt + surplus.text).startswith(prompt):
        return None
    if start > 0 and not _tokenises_alike(surplus, prompt, start):
        return None
    # Without token boundaries, the one sure bound is that a token has at least one byte.
    ends = surplus.token_ends
    pieces = _pieces(surplus.text, start, ends) if ends is not None else list(surplus.text[start:])
    scanner, used = StopScanner(sampling.stop), 0
    for piece in pieces:
        used += 1 if ends is not None else len(piece.encode())
        if used > sampling.max_new_tokens:
            return None
        scanner.add(piece)
        if scanner.matched is not None:
            return _cut(scanner, "stop", surplus)
        if ends is not None and used == sampling.max_new_tokens:
            return _cut(scanner, "length", surplus) if piece else None  # Not inside a character.
    return _cut(scanner, "stop", surplus) if surplus.ended else None


def reply_from(surplus: Surplus, reply_so_far: str, sampling: SamplingParams) -> Generation | None:
    """A chat API cannot continue a reply, so take the text after the program's constants, if it has them."""
    if not surplus.text.startswith(reply_so_far):
        return None
    scanner = StopScanner(sampling.stop)
    scanner.add(surplus.text[len(reply_so_far) :])
    return _cut(scanner, "stop" if surplus.ended or scanner.matched else "length", surplus)


def _cut(scanner: StopScanner, reason: Literal["stop", "length"], surplus: Surplus) -> Generation:
    scanner.finish()
    return Generation(
        scanner.text,
        reason,
        Usage(0, 0, 0),
        matched_stop=scanner.matched,
        surplus=surplus,
        speculated=True,
    )


def _pieces(text: str, start: int, token_ends: tuple[int, ...]) -> list[str]:
    """The tokens from `start` on. An empty one is the first bytes of the character that follows."""
    first = token_ends.index(start) + 1 if start else 0
    return [text[a:b] for a, b in zip((start, *token_ends[first:]), token_ends[first:], strict=False)]


def _tokenises_alike(surplus: Surplus, prompt: str, start: int) -> bool:
    if not _is_plain_boundary(surplus.prompt, surplus.text):
        return False
    if surplus.token_ends is None:
        return _is_plain_boundary(prompt, surplus.text[start:])
    # A run of white space is cut differently at the end of a text than before a word.
    return start in surplus.token_ends and not prompt[-2:].isspace()


def _is_plain_boundary(before: str, after: str) -> bool:
    """Whether byte-level BPE and SentencePiece tokenizers both end a token here."""
    last, following = before[-1:], after[:1]
    if following == " ":
        return not last.isspace()
    if following == "\n":
        return last.isalnum()
    return following.isalnum() and (before.endswith(' "') or (last == "\n" and not before[-2:].isspace()))
