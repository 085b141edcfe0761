"""Checks and tokenises requests on the caller's thread, so that bad input never reaches the scheduler."""

import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

from sglang_repro.inputs.model_config import ModelConfig
from sglang_repro.protocol import (
    MARK_ESCAPE,
    MAX_FRAMES,
    ContextLengthExceeded,
    GenerateRequest,
    Origin,
    ScoreRequest,
    Unsupported,
    Visual,
    common_prefix_length,
)
from sglang_repro.runtime.features.reasoning import WITH_REASONING
from sglang_repro.runtime.features.splicing import add_splices
from sglang_repro.runtime.features.strict_calls import StrictCallsRequest
from sglang_repro.runtime.requests.constrained import ConstrainedRequest
from sglang_repro.runtime.requests.generate import Decoding, TextRequest
from sglang_repro.runtime.requests.images import ImageInputs, Prepared, PromptImage
from sglang_repro.runtime.requests.request import HintRequest, Request
from sglang_repro.runtime.requests.score import OptionTokens, SelectRequest


@dataclass(frozen=True)
class InputProcessor:
    decoding: Decoding
    model: ModelConfig
    kv_tokens: int
    vision: ImageInputs | None
    lora_names: tuple[str, ...]
    can_move_kv: bool
    seeds: random.Random | None
    """For the requests that have no seed."""

    def generate(self, request: GenerateRequest, *, streams: bool = False) -> TextRequest:
        if request.session is not None:
            raise Unsupported("only an Engine keeps sessions")
        sampling = request.sampling
        seed = self.seeds.getrandbits(63) if self.seeds and sampling.seed is None else sampling.seed
        self._require_vocabulary(sampling.stop_token_ids, " in stop_token_ids")
        self._require_vocabulary([token for token, _ in sampling.logit_bias], " in logit_bias")
        if isinstance(request.prompt, str):
            prompt, images = self._with_images(request.prompt, request, {})
        elif request.visuals:
            raise ValueError("images and video need a prompt of text, not input_ids")
        else:
            prompt, images = self._ids(request.prompt), []
        if (first := request.prompt_logprobs_from) is not None and min(prompt[first:], default=0) < 0:
            raise ValueError("an image has no log-probabilities; start those of the prompt after it")
        self._require_context(len(prompt), room_for_output=sampling.max_new_tokens > 0)
        limit = min(sampling.max_new_tokens, self.model.context_length - len(prompt))
        if request.as_much_as_fits:
            limit = min(limit, max(self.kv_tokens - len(prompt) + 1, 1))
        # An output cut short by the pool would change the answers and flatter the timing, so it is refused.
        self._require_pool(len(prompt), limit)
        request = replace(request, sampling=replace(sampling, max_new_tokens=limit, seed=seed))
        made = _request_class(request)(request, prompt, self.decoding)
        made.streams, made.source = streams, request
        self._complete(made, request, prompt, images)
        return made

    def hint(
        self, prefix: str, visuals: Sequence[Visual], origin: Origin, add_special_tokens: bool
    ) -> HintRequest:
        request = GenerateRequest(
            prefix, visuals=tuple(visuals), origin=origin, add_special_tokens=add_special_tokens
        )
        tokens, images = self._with_images(prefix, request, {})
        self._require_context(len(tokens), room_for_output=False)
        self._require_pool(len(tokens), 0)
        made = HintRequest(tokens)
        made.source = prefix, visuals, origin, add_special_tokens
        self._complete(made, request, tokens, images)
        return made

    def score(self, request: ScoreRequest) -> SelectRequest:
        prepared: Prepared = {}
        context, images = self._with_images(request.context, request, prepared)
        self._require_context(len(context), room_for_output=True)
        options = [self._option(request, context, option, prepared) for option in request.options]
        longest = max(option.context_tokens + len(option.ids) for option in options)
        self._require_context(longest, room_for_output=False)
        self._require_pool(longest, 0)
        made = SelectRequest(context, options)
        made.source = request
        self._complete(made, request, context[: min(option.context_tokens for option in options)], images)
        return made

    def token_bytes(self) -> Sequence[bytes]:
        """By token id. Empty if the tokenizer is of a kind that does not tell."""
        with suppress(ValueError):
            return self.decoding.compiler.vocabulary.tokens
        return ()

    def _complete(
        self,
        made: Request[Any],
        request: GenerateRequest | ScoreRequest,
        shared: list[int],
        images: list[PromptImage],
    ) -> None:
        """Give its sequences, which all start with `shared`, what any kind of request may bring along."""
        if (adapter := request.origin.lora_path) is not None and adapter not in self.lora_names:
            known = ", ".join(self.lora_names) or "none"
            raise ValueError(f"there is no adapter {adapter!r}; the engine's lora_paths has {known}")
        for sequence in made.sequences:
            sequence.images = images
            sequence.belong_to(request.origin)
        if request.splices:
            encode = partial(self._encode, add_special_tokens=request.add_special_tokens)
            add_splices(request, made.sequences, shared, encode, can_move_kv=self.can_move_kv)

    def _option(
        self, request: ScoreRequest, context: list[int], option: str, prepared: Prepared
    ) -> OptionTokens:
        """An option's tokens are those in which context plus option departs from the context alone."""
        whole, _ = self._with_images(request.context + option, request, prepared)
        shared = common_prefix_length(context, whole)
        if shared == 0:  # The merged token would have nothing before it to be scored on.
            shared, whole = len(context), context + self._ids(self.decoding.tokenizer.encode_piece(option))
        if shared == len(whole):
            raise ValueError(f"the choice {option!r} adds no token to the prompt")
        return OptionTokens(shared, whole[shared:])

    def _with_images(
        self, text: str, request: GenerateRequest | ScoreRequest, prepared: Prepared
    ) -> tuple[list[int], list[PromptImage]]:
        # Such a text is refused without the cost of tokenising it.
        if len(text) > self.model.context_length * self.decoding.tokenizer.longest_token:
            raise ContextLengthExceeded(
                f"the prompt has {len(text)} characters, far more than fit in the model's context "
                f"of {self.model.context_length} tokens"
            )
        encode = partial(self._encode, add_special_tokens=request.add_special_tokens)
        if not (visuals := request.visuals):
            return encode(text), []
        if self.vision is None:
            raise Unsupported("the model takes text only, not images or video")
        if sum(len(visual.frames) for visual in visuals) > MAX_FRAMES:
            raise ValueError(f"a prompt takes at most {MAX_FRAMES} images and frames")

        def in_pieces(text: str) -> list[int]:
            """Cut at each escape, so that no text becomes the image's token."""
            first, *rest = MARK_ESCAPE.split(text)
            return encode(first) + [key for one in rest for key in self.decoding.tokenizer.encode_piece(one)]

        return self.vision.encode(text, visuals, in_pieces, prepared, request.origin.namespace)

    def _encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        ids = self.decoding.tokenizer.encode(text, add_special_tokens)
        self._require_vocabulary(ids)
        return ids

    def _ids(self, ids: Sequence[int]) -> list[int]:
        kinds = set(map(type, ids))
        if any(kind is bool or not issubclass(kind, Integral) for kind in kinds):
            raise ValueError("input_ids must be integers")
        self._require_vocabulary(list(set(ids)))
        return list(ids) if kinds == {int} else list(map(int, ids))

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
            raise ValueError(
                f"the prompt has {prompt_tokens} tokens{output}, too long for the KV pool "
                f"(kv_tokens={self.kv_tokens}); a larger pool takes a higher kv_tokens if that is set, "
                "and else more ranks (tp) or a larger card"
            )


def _request_class(request: GenerateRequest) -> type[TextRequest]:
    kind = TextRequest
    if request.tool_calls and request.tool_calls.triggers:
        kind = StrictCallsRequest
    elif request.sampling.is_constrained or (request.tool_calls and request.tool_calls.grammar):
        kind = ConstrainedRequest
    return kind if request.reasoning_parser is None else WITH_REASONING[kind]
