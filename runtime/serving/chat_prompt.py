"""A chat request's prompt: its messages in the model's template, up to where the reply starts."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from sglang_repro.inputs.chat_template import ChatTemplate
from sglang_repro.inputs.tool_layout import Tool
from sglang_repro.protocol import Message, ReasoningParser, Unsupported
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
) -> str:
    """`is_answer` if a constraint leaves the reply no room to think."""
    layout = template.reply_layout
    messages = list(
        map(layout.as_content, messages if template.takes_later_system else _one_system(messages))
    )
    render = partial(template.render, arguments=_arguments(template, body), tools=tools)
    continues = body.continue_final_message
    if not body.opens_turn or continues:
        return render(messages, body.opens_turn, continue_final_message=continues)
    if is_answer:
        return layout.answer_prompt(render, messages)
    prompt = render(messages, True)
    if body.reasoning_effort != "none":
        return prompt
    # Not every template has a switch.
    if parser and (stage := parser.stage_after(prompt, layout.header)) != "undecided":
        return prompt if stage == "answering" else f"{prompt}\n{parser.end}\n\n"
    return layout.answer_prompt(render, messages).removesuffix(layout.space)


def _arguments(template: ChatTemplate, body: ChatBody) -> dict[str, Any]:
    if (effort := body.reasoning_effort) is None:
        return body.chat_template_kwargs
    if effort != "none" and "reasoning_effort" not in (template.source or ""):
        raise Unsupported("reasoning_effort is not implemented by this model's chat template, but for none")
    asked = dict.fromkeys(_SWITCHES, False) if effort == "none" else {"reasoning_effort": effort}
    if clashing := [
        name for name, value in asked.items() if body.chat_template_kwargs.get(name, value) != value
    ]:
        raise ValueError(f"reasoning_effort={effort} contradicts chat_template_kwargs.{clashing[0]}")
    return body.chat_template_kwargs | asked


def _one_system(messages: Sequence[Message]) -> Sequence[Message]:
    if not (rules := [one for one in messages if one["role"] == "system"]):
        return messages
    joined = {**rules[0], "content": "\n\n".join(one["content"] for one in rules)}
    return [joined, *(one for one in messages if one["role"] != "system")]
