"""A chat request's prompt: its messages in the model's template, up to where the reply starts."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from sglang_repro.inputs.chat_template import ChatTemplate
from sglang_repro.inputs.tool_layout import Tool
from sglang_repro.protocol import Message, ReasoningParser, Unsupported
from sglang_repro.protocol.reasoning import Stage
from sglang_repro.runtime.serving.chat_body import ChatBody

# The variables by which templates switch thinking.
_SWITCHES = ("enable_thinking", "thinking")


def chat_prompt(
    template: ChatTemplate,
    body: ChatBody,
    messages: Sequence[Message],
    tools: Sequence[Tool],
    parser: ReasoningParser | None,
    is_answer: bool,
) -> tuple[str, Stage]:
    """The prompt, and the stage of thinking that it ends in. `is_answer`: a constraint forbids thinking."""
    layout, turn = template.reply_layout, (template.for_tools if tools else template).turn_layout
    messages = messages if template.takes_later_system else _one_system(messages)
    messages = list(map(layout.as_content, messages))
    render = partial(template.render, arguments=_arguments(template, body), tools=tools)
    continues = body.continue_final_message
    prompt = render(messages, body.opens_turn, continue_final_message=continues)
    stage = parser.stage_after(prompt, layout.header) if parser else "undecided"
    if not body.opens_turn or continues or not (is_answer or body.reasoning_effort == "none"):
        return prompt, stage
    if is_answer:
        prompt = layout.answer_prompt(render, messages)
        return prompt.removesuffix((turn.answer_opening or layout.space) if tools else ""), "answering"
    # Not every template has a switch.
    if parser and stage != "undecided":
        prompt += f"\n{parser.end}\n\n" * (stage != "answering")
    elif parser and tools and turn.answer_opening:  # After that, the model could no longer call.
        prompt += parser.start + parser.end + layout.header
    else:
        prompt = layout.answer_prompt(render, messages).removesuffix(layout.space)
    return prompt, "answering"


def _arguments(template: ChatTemplate, body: ChatBody) -> dict[str, Any]:
    if (effort := body.reasoning_effort) is None:
        return body.chat_template_kwargs
    if effort != "none" and "reasoning_effort" not in (template.source or ""):
        raise Unsupported("reasoning_effort is not implemented by this model's chat template, but for none")
    asked = dict.fromkeys(_SWITCHES, False) if effort == "none" else {"reasoning_effort": effort}
    for name, value in asked.items():
        if body.chat_template_kwargs.get(name, value) != value:
            raise ValueError(f"reasoning_effort={effort} contradicts chat_template_kwargs.{name}")
    return body.chat_template_kwargs | asked


def _one_system(messages: Sequence[Message]) -> Sequence[Message]:
    if not (rules := [one for one in messages if one["role"] == "system"]):
        return messages
    joined = {**rules[0], "content": "\n\n".join(one["content"] for one in rules)}
    return [joined, *(one for one in messages if one["role"] != "system")]
