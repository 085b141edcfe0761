"""Tools, calls and results in a prompt: as the model's chat template writes them, or else as plain turns."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

Turn = Mapping[str, Any]
Tool = Mapping[str, Any]

_CALL_TAG = r"(?i:[<\[]\|?(?:tool|function)_calls?\|?[>\]])"
_OPEN, _CLOSE = "<tool_call>\n", "\n</tool_call>"
_USAGE = (
    "To use one, write its name and its arguments in this form, and wait for the response:\n"
    f'{_OPEN}{{"name": "...", "arguments": {{...}}}}{_CLOSE}\n'
    "When you have the response, or need no tool, answer in plain words."
)


@dataclass(frozen=True)
class ToolLayout:
    """By default, for a template that knows no tools."""

    lists_tools: bool = False
    writes_calls: bool = False
    """And their results."""
    takes_system: bool = True
    opening: str = _OPEN
    """What comes before a call's JSON."""
    arguments_key: str = "arguments"
    takes_parallel_calls: bool = True
    """Whether one turn can hold several."""

    @property
    def tag(self) -> str:
        """What marks a call. Empty if the JSON stands alone."""
        return self.opening.removesuffix("[").strip()

    @classmethod
    def probe(cls, render: Callable[[list[Turn], list[Tool] | None], str]) -> "ToolLayout":
        """From what the template makes of an example. Calls that are not JSON could not be read back."""

        def shown(*turns: Turn, tools: list[Tool] | None = None) -> str:
            try:
                return render(list(turns), tools)
            except ValueError:
                return ""

        schema = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}}
        function = {"name": "probe_tool", "description": "x", "parameters": schema}
        tools: list[Tool] = [{"type": "function", "function": function}]
        call = {"id": "probe0001", "type": "function", "function": {"name": "probe_call", "arguments": {}}}
        user = {"role": "user", "content": "x"}
        asking = {"role": "assistant", "content": "", "tool_calls": [call]}
        answer = {"role": "tool", "content": "x", "tool_call_id": call["id"], "name": "probe_call"}
        offer, used = shown(user, tools=tools), shown(user, asking, answer, tools=tools)
        if "probe_tool" in offer:
            head = rf'({_CALL_TAG}\s*\[?)?\{{"name": "probe_call", "(arguments|parameters)": \{{'
            if found := re.search(head, used):
                twice = shown(user, asking | {"tool_calls": [call, call]}, answer, answer, tools=tools)
                is_parallel = len(re.findall('"name": "probe_call", "', twice)) > 1
                return cls(True, True, True, found[1] or "", found[2], is_parallel)
            if "probe_call" not in used and _OPEN.strip() in offer:  # It expects calls as a turn's text.
                return cls(lists_tools=True)
        return cls(takes_system="probe_rule" in shown({"role": "system", "content": "probe_rule"}, user))

    def arrange(self, messages: Sequence[Turn], tools: Sequence[Tool]) -> list[Turn]:
        """OpenAI's messages, as the template needs them."""
        if self.writes_calls:
            return list(map(self._for_template, messages if self.takes_parallel_calls else _singly(messages)))
        turns: list[Turn] = []
        after_result = False
        for message in messages:
            turn = _as_text(message)
            if after_result and turn["role"] == "user":  # Many templates require that roles alternate.
                turn["content"] = f"{turns.pop()['content']}\n{turn['content']}"
            turns.append(turn)
            after_result = message["role"] == "tool"
        if not tools or self.lists_tools:
            return turns
        lines = "\n".join(_dumps(tool.get("function", tool)) for tool in tools)
        offer = f"You have these tools, one on each line:\n{lines}\n\n{_USAGE}"
        if turns and turns[0]["role"] == "system":
            return [{**turns[0], "content": f"{turns[0]['content']}\n\n{offer}"}, *turns[1:]]
        if turns and not self.takes_system:
            return [{**turns[0], "content": f"{offer}\n\n{turns[0]['content']}"}, *turns[1:]]
        return [{"role": "system", "content": offer}, *turns]

    def _for_template(self, message: Turn) -> Turn:
        # Mistral's templates refuse an id of any other length than nine.
        start = -9 if self.opening.startswith("[TOOL_CALLS]") else 0
        turn = {name: value for name, value in message.items() if name != "tool_calls"}
        if calls := message.get("tool_calls"):
            turn["tool_calls"] = [
                {"id": call.get("id", "")[start:], "type": "function", "function": _function(call)}
                for call in calls
            ]
        if "tool_call_id" in turn:
            turn["tool_call_id"] = turn["tool_call_id"][start:]
        return turn | {"content": turn.get("content") or ""}


def _singly(messages: Sequence[Turn]) -> list[Turn]:
    """Each call in a turn of its own, and then its result. Results may have come in any order."""
    turns: list[Turn] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        if not is_result or not turns or len(calls := turns[-1].get("tool_calls") or ()) < 2:
            turns += group
            continue
        asking, results = turns.pop(), list(group)
        places = {call.get("id"): place for place, call in enumerate(calls)}
        results.sort(key=lambda result: places.get(result.get("tool_call_id"), len(calls)))
        for place, call in enumerate(calls):
            turns += [{**asking, "tool_calls": [call]}, *results[place : place + 1]]
            asking = {"role": "assistant"}
        turns += results[len(calls) :]
    return turns


def _as_text(message: Turn) -> dict[str, Any]:
    text = message.get("content") or ""
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{text}\n</tool_response>"}
    calls = [_OPEN + _dumps(_function(call)) + _CLOSE for call in message.get("tool_calls") or ()]
    rest = {name: value for name, value in message.items() if name != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [text, *calls]))}


def _function(call: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments come as JSON text. What a model has botched stays text, so that it can see its mistake."""
    name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
    try:
        return {"name": name, "arguments": json.loads(arguments) if isinstance(arguments, str) else arguments}
    except (ValueError, RecursionError):
        return {"name": name, "arguments": arguments}


def _dumps(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except RecursionError:
        raise ValueError("a tool or a call of one is nested too deeply") from None
