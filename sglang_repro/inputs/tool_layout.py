"""Tools, calls and results in a prompt: as the model's chat template writes them, or else as plain turns."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

from sglang_repro.inputs.call_syntax import EXAMPLE, CallSyntax
from sglang_repro.inputs.turn_layout import NAME, QUESTION, Show, Turn, TurnLayout, after_question

Tool = Mapping[str, Any]

_NO_PARAMETERS = {"type": "object", "properties": {}}
_BARE_TOOL = {"type": "function", "function": {"name": "probe_tool"}}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}}
PROBE_TOOL = _BARE_TOOL | {"function": {"name": "probe_tool", "description": "x", "parameters": _PARAMETERS}}
_OPEN, _CLOSE = "<tool_call>\n", "\n</tool_call>"
_USAGE = (
    "To use one, write its name and its arguments in this form, and wait for the response:\n{}\n"
    "When you have the response, or need no tool, answer in plain words."
)
# What a template may ask of a message with calls, the commonest first.
_QUIRKS = ((), ("text arguments",), ("text arguments", "no content"), ("named ids",))


@dataclass(frozen=True)
class ToolLayout:
    """What a template can do with tools. The defaults describe one that knows none."""

    lists_tools: bool = False
    writes_calls: bool = False
    """Whether it renders calls and their results."""
    takes_system: bool = True
    needs_descriptions: bool = False
    own_syntax: CallSyntax | None = None
    quirks: tuple[str, ...] = ()

    @property
    def syntax(self) -> CallSyntax:
        return self.own_syntax or CallSyntax()

    @classmethod
    def probe(cls, show: Show, turn: TurnLayout, has_parser: bool) -> "ToolLayout":
        """Renders examples. A template's form of calls is used only if we, or its own parser, can read it."""
        offer = (with_tool := partial(show, tools=[PROBE_TOOL]))(QUESTION)
        rule = {"role": "system", "content": "probe_rule"}
        plain = cls(takes_system="probe_rule" in with_tool(rule, QUESTION))
        is_picky = not show(QUESTION, tools=[_BARE_TOOL])
        listing = replace(plain, lists_tools="probe_tool" in offer, needs_descriptions=is_picky)
        function = {"name": NAME, "arguments": json.dumps(EXAMPLE)}
        calls = [{"id": f"call0000{number}", "function": function} for number in (1, 2)]
        result = {"role": "tool", "content": "probe_result", "tool_call_id": "call00001", "name": NAME}
        unread = []
        for quirks in _QUIRKS:
            layout = replace(listing, writes_calls=True, quirks=quirks)
            two, one, answer = layout._for_template(
                [*({"role": "assistant", "tool_calls": calls[:count]} for count in (2, 1)), result]
            )
            example = after_question(with_tool, two) or after_question(with_tool, one)
            if NAME in example and "probe_result" in with_tool(QUESTION, one, answer):
                if syntax := CallSyntax.of_example(turn.written(example)):
                    keeps_rule = "probe_rule" in with_tool(rule, QUESTION, one, answer)
                    return replace(layout, own_syntax=syntax, takes_system=keeps_rule)
                unread.append(layout)
        if unread and has_parser:
            return unread[0]
        # Some expect calls as a turn's text.
        return listing if not unread and (has_parser or _OPEN.strip() in offer) else plain

    def offered(self, tools: Sequence[Tool]) -> list[Tool] | None:
        """The tools to pass to the template, or None if it would not list them."""
        blank = {"description": "", "parameters": _NO_PARAMETERS}
        if self.needs_descriptions:
            tools = [{**tool, "function": blank | tool["function"]} for tool in tools]
        return list(tools) if tools and self.lists_tools else None

    def arrange(self, messages: Sequence[Turn], tools: Sequence[Tool]) -> list[Turn]:
        """OpenAI's messages, as the template needs them."""
        messages = results_in_order(messages, singly=not self.syntax.between)
        turns = self._for_template(messages) if self.writes_calls else _as_plain_turns(messages)
        questions = [at for at, turn in enumerate(turns) if turn["role"] == "user"]
        if questions and turns[0]["role"] == "system" and not self.takes_system:
            # Mistral Nemo's template puts it here itself, but drops it once a call follows.
            last = turns[questions[-1]]
            turns[questions[-1]] = {**last, "content": f"{turns[0]['content']}\n\n{last['content']}"}
            del turns[0]
        if not tools or self.lists_tools:
            return turns
        lines = "\n".join(_dumps(tool.get("function", tool)) for tool in tools)
        offer = f"You have these tools, one on each line:\n{lines}\n\n{_USAGE.format(self.syntax.example())}"
        if turns and turns[0]["role"] == "system":
            return [{**turns[0], "content": f"{turns[0]['content']}\n\n{offer}"}, *turns[1:]]
        if turns and not self.takes_system:
            return [{**turns[0], "content": f"{offer}\n\n{turns[0]['content']}"}, *turns[1:]]
        return [{"role": "system", "content": offer}, *turns]

    def _for_template(self, messages: Sequence[Turn]) -> list[Turn]:
        turns: list[Turn] = []
        ids: dict[str, str] = {}
        for message in messages:
            turn = {name: value for name, value in message.items() if name != "tool_calls"}
            turn["content"] = turn.get("content") or ""
            for call in message.get("tool_calls") or ():
                given, function = call.get("id", ""), self._called(call)
                # Mistral's templates refuse an id of any other length than nine.
                own = given[-9:].zfill(9) if self.syntax.head.startswith("[TOOL_CALLS]") else given
                ids[given] = f"functions.{function['name']}:{len(ids)}" if "named ids" in self.quirks else own
                made = {"id": ids[given], "type": "function", "function": function}
                turn.setdefault("tool_calls", []).append(made)
            if "tool_calls" in turn and "no content" in self.quirks:
                turn["content"] = None
            if "tool_calls" in turn and self.syntax.is_harmony and turn.get("reasoning_content"):
                turn["content"] = ""  # It takes either for the analysis, and refuses both.
            if "tool_call_id" in turn:
                turn["tool_call_id"] = ids.get(turn["tool_call_id"], turn["tool_call_id"])
            turns.append(turn)
        return turns

    def _called(self, call: Mapping[str, Any]) -> dict[str, Any]:
        function = _function(call)
        if "text arguments" in self.quirks:
            given = call["function"].get("arguments") or {}
            function["arguments"] = given if isinstance(given, str) else _dumps(given)
        elif self.syntax.pairs and not isinstance(function["arguments"], dict):
            function["arguments"] = {}  # What was botched cannot be written as pairs.
        return function


def _as_plain_turns(messages: Sequence[Turn]) -> list[Turn]:
    turns: list[Turn] = []
    after_result = False
    for message in messages:
        turn = _as_text(message)
        if after_result and turn["role"] == "user":  # Many templates require that roles alternate.
            turn["content"] = f"{turns.pop()['content']}\n{turn['content']}"
        turns.append(turn)
        after_result = message["role"] == "tool"
    return turns


def results_in_order(messages: Sequence[Turn], *, singly: bool = False) -> list[Turn]:
    """Results may come in any order, and few templates show their ids. `singly`: one call a turn."""
    turns: list[Turn] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        if not is_result or not turns or len(calls := turns[-1].get("tool_calls") or ()) < 2:
            turns += group
            continue
        asking, results = turns.pop(), list(group)
        places = {call.get("id"): place for place, call in enumerate(calls)}
        results.sort(key=lambda result: places.get(result.get("tool_call_id"), len(calls)))
        batches = [[call] for call in calls] if singly else [calls]
        for place, batch in enumerate(batches):
            turns += [{**asking, "tool_calls": batch}, *results[place : place + 1]]
            asking = {"role": "assistant"}
        turns += results[len(batches) :]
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
