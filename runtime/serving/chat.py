"""A conversation as requests for the engine. The chat and responses routes share it."""

import json
from dataclasses import replace

from sglang_repro.inputs.tool_layout import results_in_order
from sglang_repro.protocol import (
    IMAGE_MARK,
    MARK_ESCAPE,
    VIDEO_MARK,
    ContextLengthExceeded,
    GenerateRequest,
    ToolCalls,
    Unsupported,
    reasoning_parser,
)
from sglang_repro.runtime.requests.arguments import samples
from sglang_repro.runtime.serving.call_reader import CallForm
from sglang_repro.runtime.serving.chat_body import ChatBody, without_marks
from sglang_repro.runtime.serving.chat_prompt import chat_prompt
from sglang_repro.runtime.serving.limits import MAX_LOGPROBS
from sglang_repro.runtime.serving.message_reader import MessageForm
from sglang_repro.runtime.serving.reply_markup import between_parts, special_tokens
from sglang_repro.runtime.serving.response_template import THOUGHT_FIELDS, ResponseForm, with_fields
from sglang_repro.runtime.serving.service import Job, Service
from sglang_repro.runtime.serving.tool_choice import ToolChoice


def chat_requests(service: Service, job: Job, body: ChatBody) -> tuple[list[GenerateRequest], MessageForm]:
    if body.top_logprobs and not body.logprobs:
        raise ValueError("top_logprobs needs logprobs to be true")
    # Ordered here already, so that the images in results follow their marks.
    messages = list(map(dict, results_in_order([message.plain() for message in body.messages])))
    images, videos = ([url for one in messages for url in one.pop(mark)] for mark in (IMAGE_MARK, VIDEO_MARK))
    tools = [without_marks(tool.model_dump(exclude_none=True)) for tool in body.tools]
    characters = len(json.dumps(tools)) + sum(len(str(value)) for one in messages for value in one.values())
    most = service.context_length
    if len(messages) > most or characters > service.max_characters:
        raise ContextLengthExceeded(f"the messages are far too long for the model's context of {most} tokens")
    if body.logprobs:
        most = min(most, MAX_LOGPROBS // (body.places() * (1 + max(body.top_logprobs, 0))))

    template, choice = service.engine.chat_template, ToolChoice.of(body)
    tools, active = (tools, template.for_tools) if choice.functions else ([], template)
    sampling, space = body.sampling(most if body.limit is None else body.limit), ""
    is_constrained, turn = sampling.is_constrained or choice.is_required, active.turn_layout
    response_template = None if is_constrained else template.response_template
    parsed = with_fields(response_template, body.separate_reasoning, bool(tools))
    has_parsed_thought = bool(parsed and THOUGHT_FIELDS & parsed["fields"].keys())
    # The engine parts the thinking whose tags it has a name for. Any other is parted as the reply is read.
    name = None if turn.has_own_tags or has_parsed_thought else service.engine.reasoning_parser
    parser = reasoning_parser(name) if name else turn.tags
    parted_by = name if body.separate_reasoning else None
    is_answer = is_constrained and not parted_by
    prompt, stage = chat_prompt(template, body, messages, tools, parser, is_answer)
    if is_answer and body.opens_turn and not tools:
        prompt, sampling, space = template.reply_layout.healed(prompt, sampling)
    specials = special_tokens(service.engine.tokenizer, active, bool(tools), parsed)
    request = GenerateRequest(
        prompt if images or videos else MARK_ESCAPE.sub("", prompt),
        sampling,
        logprobs=body.logprobs,
        alternatives=body.top_logprobs,
        as_much_as_fits=body.limit is None,
        visuals=job.reader.read(images, videos),
        origin=service.origin(body),
        reasoning_parser=parted_by,
        add_special_tokens=template.takes_parts,
        tool_calls=ToolCalls(tuple(specials)),
    )
    calls = CallForm()
    if tools:
        request, calls = choice.apply(request, active.tool_layout, turn.answer_opening, specials)
    if parsed and request.tool_calls and request.tool_calls.triggers and not active.tool_layout.own_syntax:
        raise Unsupported("strict is not implemented for this model's form of a call, unless one is required")
    spellings = {token: text for text, token in specials.items()}
    return samples(request, body.n), MessageForm(
        replace(calls, markup=between_parts(active) if tools or not is_answer else ""),
        space,
        tags=None if is_answer or has_parsed_thought else parser,
        stage=stage,
        parts_thinking=body.separate_reasoning,
        response=ResponseForm(parsed, prompt, tools, spellings) if parsed else None,
    )
