"""Guidance, LMQL and Transformers, which all run a model through Transformers."""

from collections.abc import Mapping
from typing import Any, ClassVar

from sglang_repro.baselines import recipes
from sglang_repro.baselines.base import STOPS_EARLY, Model, own_program
from sglang_repro.baselines.piped import PipedBaseline
from sglang_repro.protocol import Unsupported, require_choice, require_integer


class TextBaseline(PipedBaseline):
    """A library that takes no token ids, and puts BOS in front of a text by itself."""

    def for_worker(self, text: str, add_special_tokens: bool) -> tuple[str, bool]:
        bare = self.model.tokenizer.without_bos(text)
        return bare, self.model.tokenizer.adds_bos and (add_special_tokens or bare != text)


class Guidance(TextBaseline):
    lacks: ClassVar[Mapping[str, str]] = {
        "images": "Guidance's Transformers model takes no images",
        "json_schema": "this adapter does not pass JSON Schemas to Guidance",
        "top_k and top_p": "this adapter does not pass top_k or top_p to Guidance",
        "logprobs": "Guidance lists no log-probabilities of a prompt",
        "ignore_eos": "Guidance stops at the end of text, and this workload writes past it",
    }
    choices: ClassVar[Mapping[str, str]] = {
        "order": "It keeps only the last call's KV, so the call that shares most with that one goes next.",
        "select": "Its own, which is greedy token by token and not a score.",
        "prompts": "Its own BOS token is turned off where our engine has none.",
        "usage": "Its counts take in the prompt tokens that it heals, so they are left out.",
        "ignore_eos": "It has no such setting, so it may write less than the others.",
    }

    def __init__(
        self,
        model: Mapping[str, Any],
        version: str,
        python: str | None,
        timeout: float,
        dtype: str = "auto",
        quantization: str = "none",
    ) -> None:
        require_choice("system.version", version, recipes.GUIDANCE)
        own, weights = own_program(python, "python"), _unquantised(model, dtype, quantization)
        self.honours = () if version == "0.1.8" else ("repetition_penalty", "min_p")
        self.start("guidance", own or recipes.guidance(version), weights, timeout, weights.worker_settings())


class Lmql(TextBaseline):
    lacks: ClassVar[Mapping[str, str]] = {
        "images": "LMQL takes no images",
        "json_schema": "LMQL has no JSON Schemas",
        "top_k and top_p": "this adapter does not pass top_k or top_p to LMQL",
        "logprobs": "LMQL lists no log-probabilities of a prompt",
        "ignore_eos": "LMQL stops at the end of text, and this workload writes past it",
    }
    honours = ("repetition_penalty",)
    choices: ClassVar[Mapping[str, str]] = {
        "batching": "Calls are concurrent queries on one local model, which batches them. It keeps the "
        "logits of every position, so its default batch of 32 ran out of 24 GB on HellaSwag.",
        "select": "Its `score`, with the same rule as ours.",
        "regex": "Its REGEX constraint, a token at a time, without its token cache, which repeats tokens.",
        "prompts": "Its own BOS token is turned off where the model's tokenizer adds none.",
        "ignore_eos": "It has no such setting, so it may write less than the others.",
    }

    def __init__(
        self,
        model: Mapping[str, Any],
        batch_size: int,
        python: str | None,
        timeout: float,
        dtype: str = "auto",
        quantization: str = "none",
    ) -> None:
        require_integer("system.batch_size", batch_size, 1)
        own, weights = own_program(python, "python"), _unquantised(model, dtype, quantization)
        settings = weights.worker_settings() | {
            "adds_bos": weights.tokenizer.adds_bos,
            "batch_size": batch_size,
        }
        self.start("lmql", own or recipes.lmql(), weights, timeout, settings)

    def for_worker(self, text: str, add_special_tokens: bool) -> tuple[str, bool]:
        text, has_bos = super().for_worker(text, add_special_tokens)
        if has_bos != self.model.tokenizer.adds_bos:
            raise Unsupported("LMQL would put a BOS token in front, and this model's chat template has none")
        return text, has_bos


class Transformers(PipedBaseline):
    lacks: ClassVar[Mapping[str, str]] = STOPS_EARLY
    honours = ("repetition_penalty", "min_p", "min_new_tokens", "stop_token_ids", "logit_bias", "cache_salt")
    choices: ClassVar[Mapping[str, str]] = {
        "batching": "Calls with the same settings share a left-padded `generate`. It has no prefix cache.",
        "select": "The context once, and then the options as a batch on its KV.",
        "regex": "Masks from llguidance, since it has no constraints of its own.",
    }

    def __init__(
        self,
        model: Mapping[str, Any],
        batch_size: int,
        python: str | None,
        timeout: float,
        dtype: str = "auto",
        quantization: str = "none",
    ) -> None:
        require_integer("system.batch_size", batch_size, 1)
        own, weights = own_program(python, "python"), _unquantised(model, dtype, quantization)
        settings = weights.worker_settings() | {
            "batch_size": batch_size,
            "split_images": weights.split_images,
        }
        self.start("transformers", own or recipes.transformers(), weights, timeout, settings)


def _unquantised(model: Mapping[str, Any], dtype: str, quantization: str) -> Model:
    if quantization != "none":
        raise Unsupported("this adapter does not quantise a Transformers model")
    return Model(**model, dtype=dtype, quantization=quantization)
