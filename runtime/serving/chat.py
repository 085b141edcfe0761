"""A conversation as requests for the engine. The chat and responses routes share it."""

import json

from sglang_repro.protocol import (
    IMAGE_MARK,
    VIDEO_MARK,
    ContextLengthExceeded,
    GenerateRequest,
    reasoning_parser,
)
from sglang_repro.runtime.requests.arguments import samples
from sglang_repro.runtime.serving.chat_body import ChatBody
from sglang_repro.runtime.serving.chat_prompt import chat_prompt
from sglang_repro.runtime.serving.limits import MAX_LOGPROBS
from sglang_repro.runtime.serving.message_reader import MessageForm
from sglang_repro.runtime.serving.service import Job, Service
from sglang_repro.runtime.serving.tool_choice import ToolChoice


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
    layout, name = template.reply_layout, service.engine.reasoning_parser
    parser = reasoning_parser(name) if name else template.thought_tags
    parted_by = name if body.separate_reasoning else None
    sampling, space = body.sampling(most if body.limit is None else body.limit), ""
    is_answer = (sampling.is_constrained or choice.is_required) and not parted_by
    prompt = chat_prompt(template, body, messages, tools if choice.functions else (), parser, is_answer)
    if is_answer and body.opens_turn:
        prompt, sampling, space = layout.healed(prompt, sampling)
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
    )
    if not choice.functions:
        return samples(request, body.n), MessageForm(space=space)
    request, calls = choice.apply(request, template.tool_layout)
    starts_thinking = parser is not None and parser.stage_after(prompt, layout.header) in (
        "opened",
        "thinking",
    )
    return samples(request, body.n), MessageForm(calls, "", None if is_answer else parser, starts_thinking)
