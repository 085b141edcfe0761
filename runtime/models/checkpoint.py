"""Finds a checkpoint, in a folder or on the Hub, or makes one up from a shape."""

import copy
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers import CONFIG_MAPPING

from sglang_repro.runtime.models.weights import RandomWeights, StoredWeights, Weights

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"cannot read {path}: it is not a JSON object")
    return content


class Checkpoint:
    """Small files are fetched at once; weights only when they are read, after the config has been checked."""

    def __init__(self, name: str, *, is_random: bool = False) -> None:
        self.name, self.is_random = name, is_random
        self.borrows_tokenizer = False
        self.folder = Path(name).expanduser()
        self.revision: str | None = None
        if not self.folder.is_dir():
            self.folder = self._fetch(_SMALL_FILES, _has_config_and_tokenizer)
            self.revision = self.folder.name
        if not (self.folder / "config.json").is_file():
            raise ValueError(f"model {name!r} has no config.json")
        self.config = read_json(self.folder / "config.json")

    @classmethod
    def of_shape(cls, name: str, shape: Mapping[str, Any]) -> "Checkpoint":
        """Random weights for this config.json, with a default model's tokenizer and room for its tokens."""
        checkpoint = cls(DEFAULT_VISION_MODEL if "vision_config" in shape else DEFAULT_MODEL, is_random=True)
        lender, config = checkpoint.config, copy.deepcopy(dict(shape))
        text, lenders_text = (one.get("text_config", one) for one in (config, lender))
        text["vocab_size"] = max(text.get("vocab_size", 0), lenders_text["vocab_size"])
        if "vision_config" in shape:
            config["image_token_index"] = lender["image_token_id"]
        checkpoint.name, checkpoint.revision = name, None
        checkpoint.config, checkpoint.borrows_tokenizer = config, True
        return checkpoint

    def transformers_config(self) -> Any:
        try:
            return CONFIG_MAPPING[self.config["model_type"]].from_dict(copy.deepcopy(self.config))
        except Exception as error:  # Its validators raise classes of their own.
            raise ValueError(f"the config.json of {self.name!r} is not valid: {error}") from error

    def preprocessor_type(self) -> str:
        whole = self.folder / "processor_config.json"
        settings = read_json(whole).get("image_processor") if whole.is_file() else None
        return str(
            (settings or read_json(self.folder / "preprocessor_config.json")).get("image_processor_type")
        )

    def processor_chat_template(self) -> str | None:
        """Older vision checkpoints keep theirs where a tokenizer does not look."""
        file = self.folder / "chat_template.json"
        return read_json(file).get("chat_template") if file.is_file() else None

    def open_weights(self) -> Weights:
        if self.is_random:
            return RandomWeights()
        if self.revision is not None:
            self._fetch(["model*.safetensors"], lambda folder: all(map(Path.is_file, _weight_files(folder))))
        files = _weight_files(self.folder)
        for file in files:
            if not file.is_file():
                raise ValueError(f"model {self.name!r} has no {file.name}; only safetensors weights are read")
        return StoredWeights(files, nested="vision_config" in self.config)

    def _fetch(self, patterns: list[str], is_complete: Callable[[Path], bool]) -> Path:
        """A cached copy is used as it is: a run then needs no network, and its weights stay the same."""

        def snapshot(*, offline: bool) -> Path:
            return Path(
                snapshot_download(
                    self.name, revision=self.revision, allow_patterns=patterns, local_files_only=offline
                )
            )

        try:
            if is_complete(folder := snapshot(offline=True)):
                return folder
        except (OSError, ValueError):
            pass
        try:
            return snapshot(offline=False)
        except Exception as error:  # The Hub client lets its HTTP library's own errors through.
            reason = str(error).strip().partition("\n")[0]
            raise ValueError(
                f"model {self.name!r} is not a folder, and could not be fetched from the Hub: {reason}"
            ) from error


def _has_config_and_tokenizer(folder: Path) -> bool:
    configs = ("config.json", "tokenizer_config.json")
    return all((folder / name).is_file() for name in configs) and any(
        (folder / name).is_file() for name in TOKENIZER_FILES
    )


def _weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if not index.is_file():
        return [folder / "model.safetensors"]
    return [folder / name for name in sorted(set(read_json(index).get("weight_map", {}).values()))]
