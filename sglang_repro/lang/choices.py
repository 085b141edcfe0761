"""The rules by which `select` picks a choice. docs/language.md says when each fits."""

from statistics import fmean

from sglang_repro.protocol import Scores

MEAN, SUM, UNCONDITIONAL, GREEDY = RULES = ("mean", "sum", "unconditional", "greedy")

# A first token has no probability without something before it. This says as little as a text can.
NO_CONTEXT = "\n"


def means(scores: Scores) -> list[float]:
    return list(map(fmean, _logprobs(scores)))


def winner(rule: str, scores: Scores, without_context: Scores | None) -> int:
    """The first choice wins a tie."""
    if scores.chosen is not None:
        return scores.chosen
    options = _logprobs(scores)
    if rule == GREEDY:  # Token by token. A choice that has ended goes on at its mean.
        longest = max(map(len, options))
        merits = [tokens + [fmean(tokens)] * (longest - len(tokens)) for tokens in options]
    elif without_context is not None:
        merits = [[given - alone] for given, alone in zip(means(scores), means(without_context), strict=True)]
    else:
        merits = [[sum(tokens) if rule == SUM else fmean(tokens)] for tokens in options]
    return merits.index(max(merits))


def _logprobs(scores: Scores) -> list[list[float]]:
    return [[t.logprob for t in option.logprobs if t.logprob is not None] for option in scores.options]
