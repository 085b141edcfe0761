"""A conversation as requests for the engine. The chat and responses routes share it."""

import json
from collections.abc import Mapping
from dataclasses import astuple, replace
from typing import Any

from sglang_repro.inputs.call_syntax import loose
from sglang_repro.inputs.chat_template import ChatTemplate
from sglang_repro.inputs.tokenizer import Tokenizer
from sglang_repro.protocol import (
    IMAGE_MARK,
    VIDEO_MARK,
    ContextLengthExceeded,
    GenerateRequest,
    ToolCalls,
    Unsupported,
    reasoning_parser,
)
from sglang_repro.runtime.requests.arguments import samples
from sglang_repro.runtime.serving.call_reader import CallForm
from sglang_repro.runtime.serving.chat_body import ChatBody
from sglang_repro.runtime.serving.chat_prompt import chat_prompt
from sglang_repro.runtime.serving.limits import MAX_LOGPROBS
from sglang_repro.runtime.serving.message_reader import MessageForm
from sglang_repro.runtime.serving.response_template import THOUGHT_FIELDS, ResponseForm, with_fields
from sglang_repro.runtime.serving.service import Job, Service
from sglang_repro.runtime.serving.tool_choice import ToolChoice

_HARMONY_CHANNEL = r"<\|channel\|>\w{1,16} ?(?:<\|constrain\|>)?(?:json)?<\|message\|>"


def chat_requests(service: Service, job: Job, body: ChatBody) -> tuple[list[GenerateRequest], MessageForm]:
    if body.top_logprobs and not body.logprobs:
        raise ValueError("top_logprobs needs logprobs to be true")
    sources: dict[str, list[str]] = {IMAGE_MARK: [], VIDEO_MARK: []}
    messages = [message.plain(sources) for message in body.messages]
    tools = [tool.model_dump(exclude_none=True) for tool in body.tools]
    characters = len(json.dumps(tools)) + sum(len(str(value)) for one in messages for value in one.values())
    most = service.context_length
    if len(messages) > most or characters > service.max_characters:
        raise ContextLengthExceeded(f"the messages are far too long for the model's context of {most} tokens")
    if body.logprobs:
        most = min(most, MAX_LOGPROBS // (body.places() * (1 + max(body.top_logprobs, 0))))

    template, choice = service.engine.chat_template, ToolChoice.of(body)
    tools, active = (tools, template.for_tools) if choice.functions else ([], template)
    sampling, space = body.sampling(most if body.limit is None else body.limit), ""
    is_constrained = sampling.is_constrained or choice.is_required
    parsed = (
        None
        if is_constrained
        else with_fields(template.response_template, body.separate_reasoning, bool(tools))
    )
    has_parsed_thought = bool(parsed and THOUGHT_FIELDS & parsed["fields"].keys())
    # The engine parts only the thinking whose tags it has a name for.
    turn = active.turn_layout
    name = None if turn.has_own_tags or has_parsed_thought else service.engine.reasoning_parser
    parser, parted_by = (
        reasoning_parser(name) if name else turn.tags,
        name if body.separate_reasoning else None,
    )
    is_answer = is_constrained and not parted_by
    prompt, stage = chat_prompt(template, body, messages, tools, parser, is_answer)
    if is_answer and body.opens_turn and not tools:
        prompt, sampling, space = template.reply_layout.healed(prompt, sampling)
    specials = _specials(service.engine.tokenizer, active, bool(tools), parsed)
    request = GenerateRequest(
        prompt,
        sampling,
        logprobs=body.logprobs,
        alternatives=body.top_logprobs,
        as_much_as_fits=body.limit is None,
        visuals=job.reader.read(sources[IMAGE_MARK], sources[VIDEO_MARK]),
        origin=service.origin(body),
        reasoning_parser=parted_by,
        add_special_tokens=False,
        tool_calls=ToolCalls(tuple(specials)),
    )
    calls = CallForm()
    if tools:
        request, calls = choice.apply(request, active.tool_layout, turn.answer_opening, specials)
        if (
            parsed
            and request.tool_calls
            and request.tool_calls.triggers
            and not active.tool_layout.own_syntax
        ):
            raise Unsupported(
                "strict is not implemented for this model's form of a call, unless one is required"
            )
    return samples(request, body.n), MessageForm(
        replace(calls, markup=_markup(active) if tools or not is_answer else ""),
        space,
        None if is_answer or has_parsed_thought else parser,
        stage,
        body.separate_reasoning and (turn.has_own_tags or has_parsed_thought),
        parsed and ResponseForm(parsed, prompt, tools, {token: text for text, token in specials.items()}),
    )


def _specials(
    tokenizer: Tokenizer, template: ChatTemplate, has_tools: bool, parsed: Mapping[str, Any] | None
) -> dict[str, int]:
    """The tokens that a reader looks for, but that a text would lack."""
    turn, syntax = template.turn_layout, template.tool_layout.syntax
    markup = [json.dumps(parsed, ensure_ascii=False).replace("\\", "")] if parsed else []
    markup += [turn.tags.start, turn.tags.end] if turn.tags and turn.has_own_tags else []
    markup += [turn.answer_opening, template.reply_layout.header] if turn.answer_opening else []
    markup += [syntax.head, syntax.between or "", syntax.closing] if has_tools else []
    markup += astuple(syntax.pairs) if has_tools and syntax.pairs else []
    hidden = {token for token in tokenizer.encode_piece(" ".join(markup)) if not tokenizer.decode([token])}
    return {text: token for token in sorted(hidden) if (text := tokenizer.decode([token], specials=True))}


def _markup(template: ChatTemplate) -> str:
    """Where each part of a reply is a message of its own: a regex for what stands between two."""
    turn = template.turn_layout
    if not turn.answer_opening:
        return ""
    around = [
        turn.answer_opening,
        turn.answer_closing,
        template.reply_layout.header,
        turn.tags and turn.tags.end,
    ]
    ways = [loose(one) for one in around if one and one.strip()]
    return "|".join(ways + [_HARMONY_CHANNEL] * template.tool_layout.syntax.is_harmony)
