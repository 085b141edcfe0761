"""`separate_reasoning`: a `gen` whose thinking is kept out of the text, and in a variable of its own."""

from dataclasses import dataclass, replace
from typing import Any

from sglang_repro.lang.ir import Expression, Gen, KeepMeta, Series, statements
from sglang_repro.protocol import Backend, GenerateRequest, Generation, reasoning_parser

META_KEY = "reasoning_content"
THINK_TAGS = "qwen3"


@dataclass(frozen=True)
class _ThinkingApart:
    parser: str | None

    def prepare(self, request: GenerateRequest, backend: Backend) -> GenerateRequest:
        parser = self.parser or getattr(backend, "reasoning_parser", None) or THINK_TAGS
        return replace(request, reasoning_parser=parser)

    def apply(self, request: GenerateRequest, header: str, reply: Generation) -> tuple[str, dict[str, Any]]:
        thinking, answer = reply.reasoning, reply.text
        if thinking is None:  # Not every back end parts them itself.
            thinking, answer = reasoning_parser(str(request.reasoning_parser)).split(
                answer, prompt=str(request.prompt), header=header, is_final=reply.finish_reason is not None
            )
        return answer, {META_KEY: thinking}


def separate_reasoning(expr: Expression, model_type: str | None = None) -> Expression:
    """Each `gen` in it gives only its answer, and keeps its thinking as the variable NAME_reasoning_content.

    `model_type` names the parser. The default is the back end's, or else one for <think> tags.
    """
    if model_type is not None:
        reasoning_parser(model_type)
    parts: list[Expression] = []
    for part in statements(expr):
        parts.append(replace(part, filter=_ThinkingApart(model_type)) if isinstance(part, Gen) else part)
        if isinstance(part, Gen) and part.name is not None:
            parts.append(KeepMeta(f"{part.name}_{META_KEY}", META_KEY))
    return Series(tuple(parts))
