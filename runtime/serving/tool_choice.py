"""Which tools a reply may call, and the schema that makes a call fit its tool."""

import json
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from sglang_repro.inputs.tool_layout import ToolLayout
from sglang_repro.protocol import GenerateRequest, ToolCalls
from sglang_repro.runtime.serving.call_grammar import CallGrammar
from sglang_repro.runtime.serving.call_reader import CallForm
from sglang_repro.runtime.serving.chat_body import ChatBody, Function

# Beside one of these, `properties` may not be the whole list of a function's parameters.
_MORE_PROPERTIES = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties"}


@dataclass(frozen=True)
class ToolChoice:
    functions: Mapping[str, Function]
    is_required: bool = False
    parallel: bool | None = None
    """By default the model may make several calls, but is not led to by a schema."""

    @classmethod
    def of(cls, body: ChatBody) -> Self:
        offered = {tool.function.name: tool.function for tool in body.tools}
        if len(offered) < len(body.tools):
            raise ValueError("two of the tools have the same name")
        match body.tool_choice:
            case "none":
                return cls({})
            case "auto" | "required" as mode:
                names = list(offered)
            case {"type": "function"}:
                mode, names = "required", [_name(body.tool_choice)]
            case {
                "type": "allowed_tools",
                "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)},
            }:
                names = list(map(_name, tools))
            case other:
                raise ValueError(
                    "tool_choice must be none, auto, required, a function or allowed_tools, "
                    f"not {reprlib.repr(other)}"
                )
        if unknown := set(names) - offered.keys():
            raise ValueError(f"tool_choice names {min(unknown)!r}, which is not among the tools")
        if mode == "required" and not names:
            raise ValueError("tool_choice requires a call, but there are no tools")
        return cls({name: offered[name] for name in names}, mode == "required", body.parallel_tool_calls)

    def apply(
        self, request: GenerateRequest, layout: ToolLayout, answer_opening: str, specials: Mapping[str, int]
    ) -> tuple[GenerateRequest, CallForm]:
        """A required call must fit its tool. Under a client's schema, a call may replace the answer."""
        sampling, syntax = request.sampling, layout.syntax
        if sampling.regex is not None:
            raise ValueError("regex leaves no room for a call of a tool; set tool_choice to none")
        opening, key = syntax.as_object or ("", "")
        form = CallForm(
            {name: one.parameters or {} for name, one in self.functions.items()},
            opening.rstrip().removesuffix("[").strip(),
            # A model that was not trained on the default layout often leaves its tag out.
            starts_untagged=not layout.lists_tools,
            is_json=self.is_required or sampling.is_constrained,
            is_single=self.parallel is False or not syntax.between,
            syntax=None if syntax.as_object else syntax,
        )
        calls, grammar = ToolCalls(tuple(specials)), CallGrammar(syntax, specials)
        if form.is_json:
            answer = None if self.is_required else (answer_opening, json.loads(sampling.json_schema or ""))
            tools = {name: _parameters(one) for name, one in self.functions.items()}
            calls = replace(calls, grammar=grammar.reply(tools, bool(self.parallel), answer))
        elif strict := {name: _parameters(one) for name, one in self.functions.items() if one.strict}:
            rest = grammar.rest_of_call(strict) if form.syntax else grammar.objects(strict, form.tools, key)
            calls = replace(calls, grammar=rest, triggers=form.triggers(strict, key))
        return replace(request, tool_calls=calls), form


def _name(choice: Any) -> str:
    match choice:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
    raise ValueError(f"tool_choice must name a function, not {reprlib.repr(choice)}")


def _parameters(function: Function) -> dict[str, Any]:
    parameters = {"type": "object", **(function.parameters or {})}
    if parameters["type"] != "object":
        raise ValueError(f"the parameters of the tool {function.name} must be of type object")
    listed, required = parameters.get("properties", {}), parameters.get("required", [])
    is_whole = (
        isinstance(listed, dict) and isinstance(required, list) and set(map(str, required)) <= set(listed)
    )
    if is_whole and not _MORE_PROPERTIES & parameters.keys():  # A function takes only what it lists.
        parameters.setdefault("additionalProperties", False)
    return parameters
