"""All of a model but its weights. Whatever would be refused is refused before those are fetched."""

from collections.abc import Mapping
from typing import Any

from sglang_repro.runtime.models.checkpoint import Checkpoint
from sglang_repro.runtime.models.config import load_config
from sglang_repro.runtime.text.tokenizer import Tokenizer


class OpenedModel:
    def __init__(
        self, path: str, random_weights: bool = False, shape: Mapping[str, Any] | None = None
    ) -> None:
        if random_weights and shape is not None:
            self.checkpoint = Checkpoint.of_shape(path, shape)
        else:
            self.checkpoint = Checkpoint(path, is_random=random_weights)
        self.config, self.tokenizer = load_config(self.checkpoint), Tokenizer(self.checkpoint)

    def describe(self) -> dict[str, Any]:
        return {
            "path": self.checkpoint.name,
            "revision": self.checkpoint.revision,
            "context_length": self.config.context_length,
            "random_weights": self.checkpoint.is_random,
        }
