"""How servers differ in OpenAI's API.

A field that a server refuses is sent again in another form. What a server would ignore or misread in silence
is known from the `owned_by` of its models.
"""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from sglang_repro.inputs.tool_layout import ToolLayout
from sglang_repro.lang.backends.http import BAD_INPUT, Http, status_of
from sglang_repro.lang.backends.streams import parse_reply
from sglang_repro.protocol import BackendError, SamplingParams, Unsupported

Body = dict[str, Any]
T = TypeVar("T")

RUNNING_COUNTS, ZERO_TOKENS = "continuous_usage_stats", "max_tokens=0"
# Sent on the chance that the server knows them, and dropped after any refusal, even one that names no field.
EXTRAS = (RUNNING_COUNTS, "guided_regex", "structured_outputs")
NOT_OPENAIS = ("top_k", "min_p", "repetition_penalty")
# Sent even at these values, which do nothing, lest a server take the model's own. Only at these values can
# they be dropped.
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
# By owner: which end of `priority` goes first, and the fields that it accepts and does not honour.
PRIORITY_SIGNS = {"vllm": -1, "sglang": 1, "sglang-repro": 1}
LACKS = {
    "vllm": ("stop_regex",),
    "sglang": ("stop_regex",),  # It stops, but leaves the match in the text.
    "llamacpp": (
        "repetition_penalty",
        "min_tokens",
        "stop_token_ids",
        "stop_regex",
        "cache_salt",
        "lora_path",
    ),
}
_DEPENDS_ON_OWNER = {"priority"}.union(*LACKS.values())


class Dialect:
    """What has been learnt of one server."""

    def __init__(self, http: Http) -> None:
        self._http = http
        self.owner: str | None = None
        """None until a call depends on it, and empty if the server does not say."""
        self.refused: frozenset[str] = frozenset()
        self.refusals_s = 0.0
        self._accepted: set[tuple[str, str]] = set()
        self._asking_owner = asyncio.Lock()
        self._has_priorities = False

    async def call(self, body: Body, send: Callable[[str, Body], Awaitable[T]]) -> T:
        """Tries forms of the body until one works. Only that is remembered: the call itself may be bad."""
        body = await self._for_owner(body)
        path, refused = "/chat/completions" if "messages" in body else "/completions", self.refused
        lost_s, started_at = 0.0, time.perf_counter()
        while True:
            sent = _without_refused(body, refused)
            suspects = [name for name in _refusable(sent) if (path, name) not in self._accepted]
            try:
                reply = await send(path, sent)
            except (ValueError, BackendError) as error:
                names = _blamed(suspects, str(error))
                # llama.cpp without --jinja refuses tools with a 500.
                statuses = (*BAD_INPUT, 500) if names == ["tools"] else BAD_INPUT
                if not names or status_of(error) not in statuses:
                    raise
                refused, lost_s = refused.union(names), time.perf_counter() - started_at
            else:
                self.refused |= refused
                self._accepted.update((path, name) for name in suspects)
                self.refusals_s += lost_s
                return reply

    async def _for_owner(self, body: Body) -> Body:
        if asked := [name for name in body if name in _DEPENDS_ON_OWNER and body[name] != NEUTRAL.get(name)]:
            owner = await self._ask_owner()
            if lacking := [name for name in asked if name in LACKS.get(owner, ())]:
                raise Unsupported(f"this server ({owner}) would not honour {', '.join(lacking)}")
            if "priority" in body:
                body = body | {"priority": _priority_sign(owner) * body["priority"]}
                self._has_priorities = True
        # SGLang would put a call without a priority behind even the negative ones.
        return {"priority": 0} | body if self._has_priorities else body

    async def _ask_owner(self) -> str:
        async with self._asking_owner:
            if self.owner is None:
                try:
                    self.owner = owner_of(model_cards(await self._http.text("/models")))
                except (ValueError, BackendError) as error:
                    if not status_of(error):
                        raise
                    self.owner = ""
            return self.owner


def model_cards(listing: str) -> list[Body]:
    """From the reply of `/models`. Without adapters, which have a parent."""
    with suppress(BackendError, LookupError, TypeError, AttributeError):
        return [card for card in parse_reply(listing)["data"] if not card.get("parent") and "id" in card]
    return []


def owner_of(cards: list[Body]) -> str:
    """Empty unless all agree, as behind a gateway they may not."""
    owners = {str(card.get("owned_by") or "") for card in cards}
    return owners.pop() if len(owners) == 1 else ""


def _priority_sign(owner: str) -> int:
    if owner not in PRIORITY_SIGNS:
        raise Unsupported(
            "servers differ on whether a higher priority goes first, and this one's /models does not say "
            f"that it is owned by one of {', '.join(PRIORITY_SIGNS)}"
        )
    return PRIORITY_SIGNS[owner]


def _without_refused(body: Body, refused: frozenset[str]) -> Body:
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


def _refusable(body: Body) -> list[str]:
    """The fields that have another form or can be dropped, the least needed first."""
    names = [RUNNING_COUNTS] * (RUNNING_COUNTS in body.get("stream_options", ()))
    if len(patterns := [name for name in REGEX_FIELDS if name in body]) > 1:
        names += patterns
    names += ["max_tokens"] * ("messages" in body and "max_tokens" in body)
    names += [ZERO_TOKENS] * ("echo" in body and body["max_tokens"] == 0)
    names += ["tool_choice"] * ("tools" in body and "tool_choice" not in body) + ["tools"] * _has_tools(body)
    return names + ["stream_options"] * ("stream_options" in body) + _neutral(body)


def _blamed(suspects: list[str], refusal: str) -> list[str]:
    """The first suspect that the refusal names, or all if it is a neutral setting; else the least needed."""
    named = [name for name in suspects if re.search(rf"\b({NAMED_BY.get(name, name)})\b", refusal)]
    if named := [name for name in named if name != "regex" or UNKNOWN_FIELD.search(refusal)]:
        return named if named[0] in NEUTRAL else named[:1]
    no_loss = [name for name in suspects if name in (*EXTRAS, ZERO_TOKENS)]
    return no_loss or [name for name in suspects if name in NOT_OPENAIS]
