"""A model's files, in a folder or on the Hub; or a model made up from a shape."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# Each is asked for by name, since a mirror need not serve a listing. Most models have only some.
_SMALL_FILES = (
    *TOKENIZER_FILES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("chat_template.jinja", "additional_chat_templates/tool_use.jinja", "generation_config.json"),
)
_VISION_FILES = ("chat_template.json", "preprocessor_config.json", "processor_config.json")

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def _untagged(one: dict[str, Any]) -> Any:
    """JSON has no infinity, so Transformers writes it as an object."""
    return float(str(one["__float__"])) if list(one) == ["__float__"] else one


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes(), object_hook=_untagged)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"cannot read {path}: it is not a JSON object")
    return content


def model_files(folder: Path) -> list[Path]:
    """Those that make a model or an adapter what it is."""
    kinds = (".json", ".jinja", ".txt", ".model", ".safetensors", ".bin", ".gguf")
    return sorted(file for file in folder.iterdir() if file.suffix in kinds)


def format_refusal(model: str, format_name: str) -> ValueError:
    return ValueError(
        f"the format of {model!r} ({format_name}) is not implemented; name the model that it was made from"
    )


class Repository:
    """Files in a folder or on the Hub, all of one revision."""

    kind, config_file = "model", "config.json"

    def __init__(self, name: str) -> None:
        from transformers.utils.hub import resolve_revision  # Slow to import.

        self.name, local = name, Path(name).expanduser()
        self._source = str(local) if local.is_dir() else name
        self._commit = resolve_revision(self._source)
        try:
            if (config := self.file(self.config_file)) is None:
                raise ValueError(
                    f"{self.kind} {name!r} has no {self.config_file}: it is misspelt, or no {self.kind}"
                )
        except ValueError:
            self._refuse_gguf()
            raise
        self.folder = config.parent
        self.revision = None if local.is_dir() else self.folder.name

    def _refuse_gguf(self) -> None:
        """For when a file is missing. A mirror need not list its files, so on the Hub the name tells."""
        local = Path(self._source)
        if any(local.glob("*.[gG][gG][uU][fF]")) if local.is_dir() else "gguf" in local.name.lower():
            raise format_refusal(self.name, "GGUF")

    def _required_file(self, name: str) -> Path:
        if (file := self.file(name)) is None:
            self._refuse_gguf()
            raise ValueError(f"{self.kind} {self.name!r} has no {name} that can be reached")
        return file

    def file(self, name: str) -> Path | None:
        """Found as `from_pretrained` finds it: in a folder, the cache, the Hub or its mirror."""
        from transformers.utils import cached_file

        try:
            found = cached_file(
                self._source,
                name,
                revision=self._commit,
                _raise_exceptions_for_missing_entries=name == self.config_file,
            )
        except Exception as error:  # It lets its HTTP library's own errors through.
            raise ValueError(f"{self.kind} {self.name!r} {_why_not_fetched(error)}") from error
        return None if found is None else Path(found)


class Checkpoint(Repository):
    """Small files are fetched at once; weights only when they are read, after the config has been checked."""

    def __init__(self, name: str, *, is_random: bool = False) -> None:
        super().__init__(name)
        self.config = read_json(self.folder / self.config_file)
        self.is_random, self.borrows_tokenizer = is_random, False
        for small in _SMALL_FILES + _VISION_FILES * self.has_vision:
            self.file(small)
        if not self.has_tokenizer:
            self._refuse_gguf()

    @classmethod
    def of_shape(cls, name: str, shape: Mapping[str, Any]) -> "Checkpoint":
        """Random weights for this config.json, with a default model's tokenizer and room for its tokens.

        A shape without a `model_type` only changes some settings of the named model.
        """
        if "model_type" not in shape:
            checkpoint = cls(name, is_random=True)
            for key, value in shape.items():
                own = checkpoint.config.get(key)
                checkpoint.config[key] = own | value if isinstance(own, dict) else value
            return checkpoint
        checkpoint = cls(DEFAULT_VISION_MODEL if "vision_config" in shape else DEFAULT_MODEL, is_random=True)
        lender, config = checkpoint.config, copy.deepcopy(dict(shape))
        text, lenders_text = (one.get("text_config", one) for one in (config, lender))
        text["vocab_size"] = max(text.get("vocab_size", 0), lenders_text["vocab_size"])
        if "vision_config" in shape:
            config["image_token_index"] = lender["image_token_id"]
        checkpoint.name, checkpoint.revision = name, None
        checkpoint.config, checkpoint.borrows_tokenizer = config, True
        return checkpoint

    @property
    def has_tokenizer(self) -> bool:
        return any((self.folder / name).is_file() for name in TOKENIZER_FILES)

    @property
    def has_vision(self) -> bool:
        return "vision_config" in self.config

    @property
    def text_config(self) -> dict[str, Any]:
        """The settings of the language model, which a vision model has inside."""
        inner = {"model_type": "llama", **(self.config.get("text_config") or {})} if self.has_vision else {}
        return self.config | inner

    def describe(self) -> dict[str, Any]:
        return {"path": self.name, "revision": self.revision, "random_weights": self.is_random}

    def optional_json(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name) if (self.folder / name).is_file() else {}

    def weight_files(self) -> list[Path]:
        """Downloads them if need be. Random weights have none."""
        if self.is_random:
            return []
        own = str(self.config.get("transformers_weights") or "").removesuffix(".index.json")
        if ".." in Path(own).parts or Path(own).is_absolute():
            raise ValueError(f"transformers_weights={own} is not a file of model {self.name!r}")
        for name in (names := [own] if own else ["model.safetensors", "pytorch_model.bin"]):
            if whole := self.file(name):
                return [whole]
            if index := self.file(f"{name}.index.json"):
                shards = sorted(set(read_json(index).get("weight_map", {}).values()))
                return list(map(self._required_file, shards))
        return [self._required_file(names[0])]


def _why_not_fetched(error: BaseException) -> str:
    from huggingface_hub import constants, errors

    cause = error
    while cause.__cause__ and not isinstance(cause, errors.HfHubHTTPError):
        cause = cause.__cause__
    hub = constants.ENDPOINT
    if isinstance(cause, errors.GatedRepoError):
        return f"is gated: accept its terms at {hub}, and set HF_TOKEN"
    if isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError):
        return f"is not a folder, and was not found at {hub}: it is misspelt, or private and needs HF_TOKEN"
    if isinstance(cause, errors.HfHubHTTPError) and (status := cause.response.status_code) in (401, 403, 404):
        return f"is not a folder, and {hub} answers HTTP {status}: it is misspelt, GGUF, or not offered"
    reason = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else str(cause).strip().partition("\n")[0]
    return f"is not a folder or in the cache, and {hub} is unreachable: {reason}"
