"""`select` on an API that echoes a prompt's log-probabilities: finds each option's tokens among them."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from sglang_repro.lang.backends.openai_wire import read_logprobs
from sglang_repro.protocol import (
    OptionScore,
    ScoreRequest,
    Scores,
    TokenLogprob,
    Unsupported,
    Usage,
    common_prefix_length,
)

NO_ECHO = (
    "select needs an API that echoes a list of prompts with their log-probabilities, and this one does not"
)
Prompt = str | list[int]
Echo = Callable[[Sequence[Prompt]], Awaitable[tuple[list[list[TokenLogprob]], Usage]]]
"""Asks the API for each prompt's tokens."""


async def score_ids(context: list[int], wholes: list[list[int]], echo: Echo) -> Scores:
    """Each of `wholes` is the context and an option, encoded as one text."""
    listed, usage = await echo(wholes)
    starts = [common_prefix_length(context, whole) for whole in wholes]
    return Scores(tuple(map(_option_score, listed, starts)), usage)


async def score_texts(request: ScoreRequest, echo: Echo) -> Scores:
    """Where the tokens' texts do not spell an option, the context is echoed too, to see where it ends."""
    listed, usage = await echo([request.context + option for option in request.options])
    starts, context = [], None
    for tokens, option in zip(listed, request.options, strict=True):
        if (start := _spelled_from(tokens, request.context, option)) is None:
            context = context or (await echo([request.context]))[0][0]
            same = [ours.text == theirs.text for ours, theirs in zip(context, tokens, strict=False)]
            start = [*same, False].index(False)
        starts.append(start)
    return Scores(tuple(map(_option_score, listed, starts)), usage)


def echoed_tokens(choice: dict[str, Any], prompt: Prompt, *, wrote_one: bool) -> list[TokenLogprob]:
    """The prompt's tokens, without one that the API wrote. An end-of-text token may not be listed."""
    tokens, text = read_logprobs(choice), choice.get("text") or ""
    if not isinstance(prompt, str):
        if not 0 <= len(tokens) - len(prompt) <= wrote_one:
            raise Unsupported(NO_ECHO)
        return tokens[: len(prompt)]
    if not tokens or not (text.startswith(prompt) if wrote_one else text == prompt):
        raise Unsupported(NO_ECHO)
    last = tokens[-1].text
    return tokens[:-1] if wrote_one and (text != prompt or not last or not prompt.endswith(last)) else tokens


def _spelled_from(tokens: list[TokenLogprob], context: str, option: str) -> int | None:
    """The token in which the option starts. SGLang decodes each alone, and SentencePiece's lose a space."""
    start, spelled = len(tokens), ""
    while start and len(spelled) < len(option):
        start -= 1
        spelled = (tokens[start].text or "") + spelled
    may_start_earlier = start and not tokens[start - 1].text and not option[0].isascii()  # With a lone byte.
    is_sure = spelled.endswith(option) and (context + option).endswith(spelled) and not may_start_earlier
    return start if is_sure else None


def _option_score(tokens: list[TokenLogprob], start: int) -> OptionScore:
    if not tokens[start:] or any(token.logprob is None for token in tokens[start:]):
        raise Unsupported(
            "select needs the log-probabilities of each choice's tokens, and this API lacks some"
        )
    return OptionScore(start, tuple(tokens[start:]))
