"""Reads a reply with Transformers' parser, where the tokenizer has a `response_template` for it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from sglang_repro.inputs.tool_layout import Tool
from sglang_repro.protocol import Generation

THOUGHT_FIELDS, CALLS_FIELD = {"reasoning_content", "thinking", "reasoning"}, "tool_calls"


@dataclass(frozen=True)
class ResponseForm:
    template: Mapping[str, Any]
    prompt: str
    tools: Sequence[Tool]
    specials: Mapping[int, str]
    """It may look for the token that ended the reply, which the text lacks."""


def with_fields(template: Mapping[str, Any] | None, thought: bool, calls: bool) -> dict[str, Any] | None:
    """The template without the fields that this request does not use. None if only content is left."""
    unwanted = (set() if thought else THOUGHT_FIELDS) | (set() if calls else {CALLS_FIELD})
    fields = {name: one for name, one in (template or {}).get("fields", {}).items() if name not in unwanted}
    return {**template, "fields": fields} if template and fields.keys() - {"content"} else None


class ResponseReader:
    def __init__(self, form: ResponseForm) -> None:
        self._parser: Any = ResponseParser(dict(form.template), prefix=form.prompt, tools=list(form.tools))
        self._specials, self._fed = form.specials, 0
        self.thought = self.content = ""
        self.is_thinking = self.has_failed = self._has_called = False

    def read(self, generation: Generation) -> list[tuple[str, str]]:
        """Returns the name and the arguments of each new call."""
        new, self._fed = generation.text[self._fed :], len(generation.text)
        is_ended = isinstance(generation.matched_stop, int)
        new += self._specials.get(int(generation.matched_stop or 0), "") if is_ended else ""
        calls: list[tuple[str, str]] = []
        try:
            # In pieces, since a call that it cannot parse takes the events of its whole piece with it.
            for piece in () if self.has_failed else re.split(r"(?=[<\[\n])", new):
                calls += self._take(self._parser.feed(piece))
            if generation.finish_reason and not self.has_failed:
                was_thinking, last = self.is_thinking, self._take(self._parser.finalize()[1])
                calls += last * is_ended  # Else the call was cut off, however whole it looks.
                self.is_thinking, self.has_failed = was_thinking, bool(last) and not is_ended
        except (ValueError, LookupError, TypeError, RecursionError):
            self.has_failed = True
        return calls

    def _take(self, events: list[dict[str, Any]]) -> list[tuple[str, str]]:
        calls = []
        for event in events:
            field, is_chunk = event["field"], event["type"] == "region_chunk"
            self.is_thinking = field in THOUGHT_FIELDS and event["type"] != "region_close"
            if is_chunk and self.is_thinking:
                self.thought += event["text"]
            elif is_chunk and field == "content" and not self._has_called:
                self.content += event["text"]
            elif field == CALLS_FIELD and "value" in event:
                self._has_called = True
                for call in event["value"] if isinstance(event["value"], list) else [event["value"]]:
                    function = call["function"] if "function" in call else call  # noqa: SIM401 (any type)
                    name, given = str(function["name"]), function.get("arguments") or {}
                    calls.append(
                        (name, given if isinstance(given, str) else json.dumps(given, ensure_ascii=False))
                    )
        return calls
