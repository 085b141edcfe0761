"""A model as the simulator needs it: its config.json, and any tokenizer."""

import re
from array import array
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from threading import Lock
from typing import Any

from cachetools import LRUCache, cached

from sglang_repro.inputs.checkpoint import DEFAULT_MODEL, Checkpoint
from sglang_repro.inputs.model_config import ModelConfig
from sglang_repro.inputs.tokenizer import Tokenizer
from sglang_repro.runtime.models.llama import Llama
from sglang_repro.runtime.models.registry import OpenedModel

KEPT_TOKENS = 2**22
BORROWED = f"The model has no tokenizer, so text is counted in the tokens of {DEFAULT_MODEL}."


class RememberingTokenizer(Tokenizer):
    """A chat's every turn repeats those before it, and tokenising them anew would take half of a simulation.

    No token spans a separator, so the text is cut before each.
    """

    _cuts: re.Pattern[str] | None = None  # The base class encodes before this is set.

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        remembered = cached(LRUCache(KEPT_TOKENS, len), lock=Lock())
        self._piece = remembered(lambda text: array("i", Tokenizer.encode(self, text, False)))
        self._cuts = re.compile(f"(?={self.separator_pattern()})")

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if add_special_tokens or self._cuts is None:
            return super().encode(text, add_special_tokens)
        return list(chain.from_iterable(map(self._piece, self._cuts.split(text))))


class SimulatedModel(OpenedModel):
    """No code runs it, so no architecture or format is refused."""

    def __init__(self, path: str, shape: Mapping[str, Any] | None = None) -> None:
        if shape and "model_type" not in shape:
            shape = {key: value for key, value in shape.items() if value is not None}
        self.checkpoint = Checkpoint.of_shape(path, shape) if shape else Checkpoint(path, is_random=True)
        self.cls, self.stated = Llama, ModelConfig.of(self.checkpoint)
        config, lender = self.stated, self.checkpoint
        self.has_tokenizer = lender.has_tokenizer
        if not self.has_tokenizer:
            lender = Checkpoint(DEFAULT_MODEL, is_random=True)
            vocabulary = max(config.vocabulary, lender.config["vocab_size"])
            config = replace(config, vocabulary=vocabulary, eos_ids=frozenset())
        self.tokenizer = RememberingTokenizer(lender)
        self.config = config.with_eos_of(self.tokenizer)

    @property
    def sees_images(self) -> bool:
        return self.has_tokenizer and super().sees_images
