"""Checks and tokenises requests on the caller's thread, so that bad input never reaches the scheduler."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any, TypeVar

from sglang_repro.inputs.model_config import ModelConfig
from sglang_repro.inputs.tokenizer import Tokenizer
from sglang_repro.protocol import (
    MAX_FRAMES,
    ContextLengthExceeded,
    GenerateRequest,
    Origin,
    SamplingParams,
    ScoreRequest,
    Unsupported,
    Visual,
    common_prefix_length,
    reasoning_parser,
)
from sglang_repro.runtime.constrained.compiler import ConstraintCompiler
from sglang_repro.runtime.requests.constrained import ConstrainedRequest, Jumping
from sglang_repro.runtime.requests.generate import TextRequest
from sglang_repro.runtime.requests.pictures import Picture, Prepared, VisualPrompts
from sglang_repro.runtime.requests.reasoning import (
    ReasoningRequest,
    ReasoningWithStrictCalls,
    Thinking,
    ThinkingFirst,
)
from sglang_repro.runtime.requests.request import HintRequest, Request
from sglang_repro.runtime.requests.score import OptionTokens, SelectRequest
from sglang_repro.runtime.requests.splices import token_splices
from sglang_repro.runtime.requests.tool_calls import StrictCallsRequest
from sglang_repro.runtime.scheduling.sequence import TokenSplice

R = TypeVar("R", bound=Request[Any])


@dataclass(frozen=True)
class InputProcessor:
    tokenizer: Tokenizer
    model: ModelConfig
    kv_tokens: int
    compiler: ConstraintCompiler
    jumping: Jumping
    vision: VisualPrompts | None
    lora_names: tuple[str, ...] = ()
    can_splice: bool = False

    def generate(self, request: GenerateRequest, *, streams: bool = False) -> TextRequest:
        if request.session is not None:
            raise Unsupported("only an Engine keeps sessions")
        self._require_vocabulary(request.sampling.stop_token_ids, " in stop_token_ids")
        self._require_vocabulary([token for token, _ in request.sampling.logit_bias], " in logit_bias")
        if isinstance(request.prompt, str):
            prompt, pictures = self._with_pictures(request.prompt, request, {})
        elif request.visuals:
            raise ValueError("images and video need a prompt of text, not input_ids")
        else:
            prompt, pictures = self._ids(request.prompt), []
        if (
            request.prompt_logprobs_from is not None
            and min(prompt[request.prompt_logprobs_from :], default=0) < 0
        ):
            raise ValueError("an image has no log-probabilities; start those of the prompt after it")
        self._require_context(len(prompt), room_for_output=request.sampling.max_new_tokens > 0)
        limit = min(request.sampling.max_new_tokens, self.model.context_length - len(prompt))
        if request.as_much_as_fits:
            limit = min(limit, max(self.kv_tokens - len(prompt) + 1, 1))
        # An output cut short by the pool would change the answers and flatter the timing, so it is refused.
        self._require_pool(len(prompt), limit)
        request = replace(request, sampling=replace(request.sampling, max_new_tokens=limit))
        self._require_adapter(request.origin.lora_path)
        splices = self._splices(request, request.prompt, prompt)
        text_request = _complete(
            self._text_request(request, prompt), request, request.origin, pictures, splices
        )
        text_request.streams = streams
        return text_request

    def _text_request(self, request: GenerateRequest, prompt: list[int]) -> TextRequest:
        calls, thinking = request.tool_calls, self._thinking(request)
        tags = [thinking.parser.start, thinking.parser.end] if thinking else []
        marks = self.tokenizer.marks([*tags, calls.tag] if calls else tags)
        generation = (request, prompt, self.model.eos_ids, self.tokenizer.decode, marks)
        compiled = partial(self.compiler.compile, namespace=request.origin.namespace)
        if request.sampling.is_constrained:
            constrained = (compiled(request.sampling), self.jumping, *generation)
            return ThinkingFirst(thinking, *constrained) if thinking else ConstrainedRequest(*constrained)
        if calls and calls.json_schema:
            strict = (calls, compiled(SamplingParams(json_schema=calls.json_schema)), *generation)
            return ReasoningWithStrictCalls(thinking, *strict) if thinking else StrictCallsRequest(*strict)
        return ReasoningRequest(thinking, *generation) if thinking else TextRequest(*generation)

    def _thinking(self, request: GenerateRequest) -> Thinking | None:
        if request.reasoning_parser is None:
            return None
        prompt = request.prompt
        text = prompt if isinstance(prompt, str) else self.tokenizer.decode(prompt, specials=True)
        header = self.tokenizer.chat_template.reply_layout.header
        return Thinking(reasoning_parser(request.reasoning_parser), text, header)

    def hint(
        self, prefix: str, visuals: Sequence[Visual], origin: Origin, add_special_tokens: bool
    ) -> HintRequest:
        request = GenerateRequest(
            prefix, visuals=tuple(visuals), origin=origin, add_special_tokens=add_special_tokens
        )
        tokens, pictures = self._with_pictures(prefix, request, {})
        self._require_context(len(tokens), room_for_output=False)
        self._require_pool(len(tokens), 0)
        self._require_adapter(origin.lora_path)
        return _complete(HintRequest(tokens), (prefix, visuals, origin, add_special_tokens), origin, pictures)

    def score(self, request: ScoreRequest) -> SelectRequest:
        prepared: Prepared = {}
        context, pictures = self._with_pictures(request.context, request, prepared)
        self._require_context(len(context), room_for_output=True)
        options = [self._option(request, context, option, prepared) for option in request.options]
        longest = max(option.context_tokens + len(option.ids) for option in options)
        self._require_context(longest, room_for_output=False)
        self._require_pool(longest, 0)
        self._require_adapter(request.origin.lora_path)
        shared = context[: min(option.context_tokens for option in options)]
        splices = self._splices(request, request.context, shared)
        return _complete(SelectRequest(context, options), request, request.origin, pictures, splices)

    def _splices(
        self, request: GenerateRequest | ScoreRequest, text: str | tuple[int, ...], tokens: list[int]
    ) -> list[TokenSplice]:
        if not request.splices:
            return []
        if not self.can_splice:
            raise Unsupported("splice_kv needs a model whose only positions are RoPE's, as Llama's are")
        if request.visuals or not isinstance(text, str):
            raise Unsupported("splice_kv needs a prompt of text alone")
        return token_splices(
            request, text, tokens, partial(self._encode, add_special_tokens=request.add_special_tokens)
        )

    def _require_adapter(self, name: str | None) -> None:
        if name is not None and name not in self.lora_names:
            known = ", ".join(self.lora_names) or "none"
            raise ValueError(f"there is no adapter {name!r}; the engine's lora_paths has {known}")

    def _option(
        self, request: ScoreRequest, context: list[int], option: str, prepared: Prepared
    ) -> OptionTokens:
        """An option's tokens are those in which context plus option departs from the context alone."""
        whole, _ = self._with_pictures(request.context + option, request, prepared)
        shared = common_prefix_length(context, whole)
        if shared == 0:  # The merged token would have nothing before it to be scored on.
            shared, whole = len(context), context + self._ids(self.tokenizer.encode_piece(option))
        if shared == len(whole):
            raise ValueError(f"the choice {option!r} adds no token to the prompt")
        return OptionTokens(shared, whole[shared:])

    def _with_pictures(
        self, text: str, request: GenerateRequest | ScoreRequest, prepared: Prepared
    ) -> tuple[list[int], list[Picture]]:
        if not (visuals := request.visuals):
            return self._encode(text, request.add_special_tokens), []
        if self.vision is None:
            raise Unsupported("the model takes text only, not images or video")
        if sum(len(visual.frames) for visual in visuals) > MAX_FRAMES:
            raise ValueError(f"a prompt takes at most {MAX_FRAMES} images and frames")
        return self.vision.encode(text, visuals, self._encode, prepared, request.origin.namespace)

    def _encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if len(text) > self.model.context_length * self.tokenizer.longest_token:  # No need to tokenise it.
            raise ContextLengthExceeded(
                f"the prompt has {len(text)} characters, far more than fit in the model's context "
                f"of {self.model.context_length} tokens"
            )
        ids = self.tokenizer.encode(text, add_special_tokens)
        self._require_vocabulary(ids)
        return ids

    def _ids(self, ids: Sequence[int]) -> list[int]:
        if any(kind is bool or not issubclass(kind, Integral) for kind in set(map(type, ids))):
            raise ValueError("input_ids must be integers")
        self._require_vocabulary(ids)
        return list(map(int, ids))

    def _require_vocabulary(self, ids: Sequence[int], where: str = "") -> None:
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self.model.vocabulary:
                raise ValueError(
                    f"token id {token}{where} is outside the model's vocabulary of {self.model.vocabulary}"
                )

    def _require_context(self, tokens: int, *, room_for_output: bool) -> None:
        if tokens == 0:
            raise ValueError("the prompt is empty")
        if tokens + room_for_output > self.model.context_length:
            raise ContextLengthExceeded(
                f"the prompt has {tokens} tokens, "
                f"too long for the model's context of {self.model.context_length}"
            )

    def _require_pool(self, prompt_tokens: int, output_tokens: int) -> None:
        if prompt_tokens + max(output_tokens - 1, 0) > self.kv_tokens:
            output = f" and up to {output_tokens} new ones" if output_tokens > 1 else ""
            raise ContextLengthExceeded(
                f"the prompt has {prompt_tokens} tokens{output}, too long for the KV pool "
                f"(kv_tokens={self.kv_tokens}); a larger pool takes a higher kv_tokens if that is set, "
                "and else more ranks (tp) or a larger card"
            )


def _complete(
    request: R, source: object, origin: Origin, pictures: list[Picture], splices: Sequence[TokenSplice] = ()
) -> R:
    request.source = source
    for sequence in request.sequences:
        sequence.pictures = pictures
        sequence.belong_to(origin)
        for splice in splices:
            sequence.splice(splice)
    return request
