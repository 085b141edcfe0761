"""`separate_reasoning`: a `gen` whose thinking is kept out of the text, and in a variable of its own."""

from dataclasses import replace

from sglang_repro.lang.ir import Expression, Gen, KeepThought, Series, statements
from sglang_repro.protocol import GenerateRequest, Generation, reasoning_parser

THOUGHT = "reasoning_content"
THINK_TAGS = "qwen3"


def thought_and_answer(request: GenerateRequest, header: str, reply: Generation) -> tuple[str, str]:
    """Not every back end parts them itself. In a chat, `header` is what opens the reply's turn."""
    if reply.reasoning is not None:
        return reply.reasoning, reply.text
    return reasoning_parser(str(request.reasoning_parser)).split(
        reply.text, prompt=str(request.prompt), header=header, is_final=reply.finish_reason is not None
    )


def separate_reasoning(expr: Expression, model_type: str | None = None) -> Expression:
    """Each `gen` in it gives only its answer, and keeps its thinking as the variable NAME_reasoning_content.

    `model_type` names the parser. The default is the back end's, or else one for <think> tags.
    """
    if model_type is not None:
        reasoning_parser(model_type)
    parts: list[Expression] = []
    for part in statements(expr):
        if isinstance(part, Gen):
            part = replace(part, thinks_apart=True, reasoning_parser=model_type)
        parts.append(part)
        if isinstance(part, Gen) and part.name is not None:
            parts.append(KeepThought(f"{part.name}_{THOUGHT}"))
    return Series(tuple(parts))
