"""SGLang itself: the engine that the paper's authors maintain today."""

import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, ClassVar

from sglang_repro.baselines import recipes
from sglang_repro.baselines.base import STOPS_EARLY, Model, own_program
from sglang_repro.baselines.piped import PipedBaseline
from sglang_repro.protocol import Unsupported, Visual, finished


class SglangUpstream(PipedBaseline):
    lacks: ClassVar[Mapping[str, str]] = STOPS_EARLY | {
        "ignore_eos and stop_token_ids": "under ignore_eos, SGLang ignores stop_token_ids too"
    }
    # Its repetition penalty leaves out the prompt.
    honours = (
        *("frequency_penalty", "presence_penalty", "min_p", "min_new_tokens"),
        *("stop_token_ids", "stop_regex", "logit_bias", "cache_salt"),
    )
    choices: ClassVar[Mapping[str, str]] = {
        "order": "Longest prefix first, as in the paper; its default is first come, first served. It also "
        "gets our prefix hints.",
        "select": "As its own frontend does it: the context, and then each option's log-probabilities.",
        "regex": "Its own, by llguidance, as for vLLM.",
        "seed": "It reads a call's seed only in its slower deterministic mode, which is left off.",
    }

    def __init__(
        self,
        model: Mapping[str, Any],
        python: str | None,
        timeout: float,
        dtype: str = "auto",
        quantization: str = "none",
        options: Mapping[str, Any] | None = None,
    ) -> None:
        own, weights = own_program(python, "python"), Model(**model, dtype=dtype, quantization=quantization)
        if weights.device != "cuda":
            raise Unsupported("SGLang's official wheels need an NVIDIA GPU")
        if quantization != "none":
            raise Unsupported("this adapter does not quantise a model for SGLang")
        settings = engine_arguments(weights) | dict(options or {})
        # Its ranks meet through a file, since torch's store over TCP listens on every interface.
        self._folder = tempfile.TemporaryDirectory(prefix="sglang-repro-")
        store = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": Path(self._folder.name, "store").as_uri()}
        interpreter = own or recipes.sglang()
        self.start("sglang", interpreter, weights, timeout, settings, store, kv_tokens=weights.kv_tokens)

    def shutdown(self) -> None:
        super().shutdown()
        self._folder.cleanup()

    def submit_hint(
        self, prefix: str, visuals: Sequence[Visual] = (), add_special_tokens: bool = True
    ) -> Future[None]:
        return finished() if visuals else self.send_hint(prefix, add_special_tokens)


def engine_arguments(weights: Model) -> dict[str, Any]:
    return {
        "model_path": str(weights.folder),
        "dtype": weights.dtype,
        "context_length": weights.config.context_length,
        "max_total_tokens": weights.kv_tokens,
        "schedule_policy": "lpm",
        "grammar_backend": "llguidance",
        "allow_auto_truncate": True,  # Of outputs, as with ours. A prompt that is too long never gets there.
    }
