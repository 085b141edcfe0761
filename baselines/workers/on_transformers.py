"""Transformers' `generate`, in batches of calls with the same settings."""

import io
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import llguidance.hf
import numpy as np
import torch
import transformers
from PIL import Image

from sglang_repro.baselines.workers.link import (
    Link,
    Request,
    as_images,
    continuation,
    cut_at_stop,
    likeliest_of,
    load_tokenizer,
    option_tokens,
    prompt_reading,
    reads_prompt,
    scores_of,
)
from sglang_repro.protocol import GenerateRequest, Generation, SamplingParams, ScoreRequest, Scores, Usage


def serve(
    link: Link, model: str, device: str, dtype: str, eos_ids: list[int], batch_size: int, split_images: bool
) -> None:
    worker = Worker(model, device, dtype, eos_ids, split_images)
    link.ready(transformers.__version__, dtype)
    for waiting in link.backlog(flush=lambda: None):
        oldest = next(iter(waiting))
        alike = [number for number, other in waiting.items() if _batches_with(waiting[oldest], other)]
        batch: dict[int, Any] = {number: waiting.pop(number) for number in alike[:batch_size] or [oldest]}
        with link.failing(*batch), torch.inference_mode():
            alone = worker.read if reads_prompt(batch[oldest]) else worker.score
            replies = worker.generate(list(batch.values())) if alike else [alone(batch[oldest])]
            for number, reply in zip(batch, replies, strict=True):
                link.reply(number, reply)


def _batches_with(first: Request, other: Request) -> bool:
    if (
        isinstance(first, ScoreRequest)
        or isinstance(other, ScoreRequest)
        or any(map(reads_prompt, (first, other)))
    ):
        return False
    own = {"max_new_tokens": 0, "seed": None, "stop": ()}
    same_settings = replace(first.sampling, **own) == replace(other.sampling, **own)  # type: ignore[arg-type]
    same_start = first.add_special_tokens == other.add_special_tokens
    return same_settings and same_start and bool(first.visuals) == bool(other.visuals)


def _processors(sampling: SamplingParams, is_real: torch.Tensor, ends: list[int]) -> Iterator[Any]:
    if sampling.logit_bias:
        yield transformers.SequenceBiasLogitsProcessor(
            {(token,): float(by) for token, by in sampling.logit_bias}
        )
    if sampling.repetition_penalty != 1:
        penalise = transformers.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))

        def without_padding(ids: torch.Tensor, scores: torch.Tensor) -> Any:
            """Or the pad token, which may be the end of text, would count as written."""
            is_kept = torch.nn.functional.pad(is_real, (0, ids.shape[1] - is_real.shape[1]), value=1)
            return penalise(ids.where(is_kept.bool(), ids[:, -1:]), scores)

        yield without_padding
    if sampling.min_new_tokens and ends:
        yield transformers.MinNewTokensLengthLogitsProcessor(
            is_real.shape[1], sampling.min_new_tokens, ends, str(is_real.device)
        )


class Worker:
    def __init__(self, folder: str, device: str, dtype: str, eos_ids: list[int], split_images: bool) -> None:
        sees = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
        kind: Any = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
        self._model = kind.from_pretrained(folder, dtype=getattr(torch, dtype)).to(device).eval()
        self._model.generation_config = transformers.GenerationConfig()  # Not the checkpoint's own settings.
        self._tokenizer = load_tokenizer(folder, padding_side="left")
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token
        self._processor: Any = None
        if sees:
            self._processor = transformers.AutoProcessor.from_pretrained(folder, padding_side="left")
            if not split_images and hasattr(self._processor.image_processor, "do_image_splitting"):
                self._processor.image_processor.do_image_splitting = False
        self._ends = eos_ids
        vocabulary = self._model.config.get_text_config().vocab_size
        self._grammar_tokens = llguidance.hf.from_tokenizer(self._tokenizer, vocabulary, self._ends)

    def generate(self, requests: list[GenerateRequest]) -> list[Generation]:
        inputs, sampling = self._inputs(requests).to(self._model.device), requests[0].sampling
        start, ends = inputs["input_ids"].shape[1], [] if sampling.ignore_eos else self._ends
        ends = [*ends, *sampling.stop_token_ids]
        replies: dict[int, Generation] = {}

        def note_finished(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            for row, request in enumerate(requests):
                output, own = ids[row, start:].tolist(), request.sampling
                at_end, at_limit = output[-1] in ends, len(output) >= own.max_new_tokens
                if row not in replies and (at_end or at_limit or own.stop):
                    shown = output[:-1] if at_end else output
                    text = continuation(self._tokenizer, ids[row, max(0, start - 4) : start].tolist(), shown)
                    kept, reason = cut_at_stop(text, own.stop, at_limit and not at_end)
                    if at_end or at_limit or kept != text:
                        usage = Usage(int(inputs["attention_mask"][row].sum()), None, len(output))
                        replies[row] = Generation(kept, reason, usage)
            return torch.tensor([row in replies for row in range(len(requests))], device=ids.device)

        if sampling.seed is not None:
            torch.manual_seed(sampling.seed)
        drawing = {
            "temperature": float(sampling.temperature),
            "top_p": sampling.top_p,
            "top_k": max(sampling.top_k, 0),
            "min_p": sampling.min_p or None,
        }
        masks = [self._masker(requests, start, replies)] if sampling.is_constrained else []
        self._model.generate(
            **inputs,
            **(drawing if sampling.temperature else {}),
            do_sample=sampling.temperature > 0,
            max_new_tokens=max(request.sampling.max_new_tokens for request in requests),
            eos_token_id=None,
            pad_token_id=self._tokenizer.pad_token_id,
            stopping_criteria=[note_finished],
            logits_processor=[*_processors(sampling, inputs["attention_mask"], ends), *masks],
        )
        return [replies[row] for row in range(len(requests))]

    def score(self, request: ScoreRequest) -> Scores:
        """The context once, and then all options as a batch on its KV."""
        options, device = option_tokens(request, self._tokenizer.encode), self._model.device
        shared = min(start for _, start in options) - 1
        cache = None
        if shared:
            cache = self._model(
                torch.tensor([options[0][0][:shared]], device=device), logits_to_keep=1
            ).past_key_values
            cache.batch_repeat_interleave(len(options))
        tails = torch.nn.utils.rnn.pad_sequence(
            [torch.tensor(whole[shared:-1]) for whole, _ in options], True
        )
        logprobs = self._model(tails.to(device), past_key_values=cache).logits.float().log_softmax(-1)
        own = (
            [rows[at - 1 - shared, whole[at]].item() for at in range(start, len(whole))]
            for rows, (whole, start) in zip(logprobs, options, strict=True)
        )
        return scores_of(options, own)

    def read(self, request: GenerateRequest) -> Generation:
        (logits,) = self._model(torch.tensor([request.prompt], device=self._model.device)).logits
        return prompt_reading(request, likeliest_of(logits, request.alternatives))

    def _inputs(self, requests: list[GenerateRequest]) -> Any:
        texts, files = map(list, zip(*map(as_images, requests), strict=True))
        settings = {
            "padding": True,
            "add_special_tokens": requests[0].add_special_tokens,
            "return_tensors": "pt",
        }
        if not requests[0].visuals:
            return self._tokenizer(texts, **settings)
        images = [[Image.open(io.BytesIO(file)) for file in own] for own in files]
        return self._processor(text=texts, images=images, **settings)

    def _masker(self, requests: list[GenerateRequest], start: int, finished: dict[int, Generation]) -> Any:
        """Transformers has no constraints of its own; this is llguidance's way to add them."""
        sampling, matcher = requests[0].sampling, llguidance.LLMatcher
        if sampling.json_schema is None:
            grammar = matcher.grammar_from_regex(sampling.regex or "")
        else:
            grammar = matcher.grammar_from_json_schema(sampling.json_schema)
        first = matcher(self._grammar_tokens, grammar)
        if first.is_error():
            raise ValueError(first.get_error())
        matchers = [first.deep_copy() for _ in requests]

        def mask(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            for row, one in enumerate(matchers):
                if row not in finished:
                    one.consume_tokens(ids[row, start:][-1:].tolist())
                    barred = np.frombuffer(one.compute_logit_bias(), dtype=np.uint8) == 0
                    scores[row].masked_fill_(torch.from_numpy(barred).to(scores.device), -torch.inf)
            return scores

        return mask
