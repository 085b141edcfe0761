"""Servers spell some of OpenAI's API differently. What one refuses is asked for in the next spelling."""

import re
from typing import Any

from sglang_repro.inputs.tool_layout import ToolLayout
from sglang_repro.protocol import SamplingParams

Body = dict[str, Any]

RUNNING_COUNTS, ZERO_TOKENS = "continuous_usage_stats", "max_tokens=0"
# Sent on the chance that the server knows them. They go after any refusal, even one that names nothing.
EXTRAS = (RUNNING_COUNTS, "guided_regex", "structured_outputs")
# A server would take these from the model's own settings, so they are sent even where they ask for nothing.
# Only then can they be done without. OpenAI's own API lacks the first three.
NOT_OPENAIS = ("top_k", "min_p", "repetition_penalty")
NEUTRAL = {
    name: getattr(SamplingParams, name)
    for name in (*NOT_OPENAIS, "top_p", "frequency_penalty", "presence_penalty")
}
REGEX_FIELDS = ("guided_regex", "structured_outputs", "regex")
# A refusal that names `regex` may be about the pattern, and then the field must stay.
UNKNOWN_FIELD = re.compile(r"(?i)unknown|unrecogni|unexpected|extra|not (implemented|permitted)|parameter")
# The words by which a refusal may name one, where there are more than its own name.
NAMED_BY = {
    RUNNING_COUNTS: f"{RUNNING_COUNTS}|stream_options",
    "max_tokens": "max_(completion_)?tokens",
    "tool_choice": "tool.choice",
    "tools": r"[Tt]ool\w*",
}


def spelled(body: Body, refused: frozenset[str]) -> Body:
    if "tools" in refused and _has_tools(body):
        body = body | {"messages": ToolLayout().arrange(body["messages"], body.get("tools", ()))}
    needed = {"max_tokens", *NEUTRAL}.difference(_neutral(body))
    body = {name: value for name, value in body.items() if name not in refused or name in needed}
    if "stream_options" in body and RUNNING_COUNTS in refused:
        body["stream_options"] = {"include_usage": True}
    if "messages" in body and "max_tokens" in refused:
        body["max_completion_tokens"] = body.pop("max_tokens")
    if body.get("echo") and ZERO_TOKENS in refused:
        body["max_tokens"] = 1
    if "tools" in body and "tool_choice" in refused:  # vLLM without a tool parser still lays the tools out.
        body["tool_choice"] = "none"
    return body


def _neutral(body: Body) -> list[str]:
    return [name for name, value in NEUTRAL.items() if body.get(name) == value]


def _has_tools(body: Body) -> bool:
    return "tools" in body or any("tool_calls" in m or m["role"] == "tool" for m in body.get("messages", ()))


def refusable(body: Body) -> list[str]:
    """What it has that can be put otherwise, or done without; the least needed first."""
    names = [RUNNING_COUNTS] * (RUNNING_COUNTS in body.get("stream_options", ()))
    if len(patterns := [name for name in REGEX_FIELDS if name in body]) > 1:
        names += patterns
    names += ["max_tokens"] * ("messages" in body and "max_tokens" in body)
    names += [ZERO_TOKENS] * ("echo" in body and body["max_tokens"] == 0)
    names += ["tool_choice"] * ("tools" in body and "tool_choice" not in body) + ["tools"] * _has_tools(body)
    return names + ["stream_options"] * ("stream_options" in body) + _neutral(body)


def blamed(suspects: list[str], refusal: str) -> list[str]:
    """The first that it names, or all the neutral settings that it names; or else what is the least loss."""
    named = [name for name in suspects if re.search(rf"\b({NAMED_BY.get(name, name)})\b", refusal)]
    if named := [name for name in named if name != "regex" or UNKNOWN_FIELD.search(refusal)]:
        return named if named[0] in NEUTRAL else named[:1]
    no_loss = [name for name in suspects if name in (*EXTRAS, ZERO_TOKENS)]
    return no_loss or [name for name in suspects if name in NOT_OPENAIS]
