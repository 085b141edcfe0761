"""Finds a checkpoint, in a folder or on the Hub, and reads its tensors."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)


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

    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = Path(name).expanduser()
        self.revision: str | None = None
        if not self.folder.is_dir():
            self.folder = self._fetch(_SMALL_FILES, _has_config_and_tokenizer)
            self.revision = self.folder.name
        if not (self.folder / "config.json").is_file():
            raise ValueError(f"model {name!r} has no config.json")

    def open_weights(self) -> "Weights":
        if self.revision is not None:
            self._fetch(["model*.safetensors"], lambda folder: all(map(Path.is_file, _weight_files(folder))))
        files = _weight_files(self.folder)
        for file in files:
            if not file.is_file():
                raise ValueError(f"model {self.name!r} has no {file.name}; only safetensors weights are read")
        return Weights(files)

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


class Weights:
    """Hands out each tensor once, so that any which the model did not ask for can be refused."""

    def __init__(self, files: list[Path]) -> None:
        self._files: dict[str, Path] = {}
        for file in files:
            try:
                with safe_open(file, "pt") as tensors:
                    self._files.update(dict.fromkeys(tensors.keys(), file))
            except SafetensorError as error:
                raise ValueError(f"cannot read {file}: {error}") from error

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def take(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self._files:
            raise ValueError(f"the checkpoint lacks the tensor {name}")
        # Opened for each tensor, so that pages of the file do not stay resident beside the packed weights.
        with safe_open(self._files.pop(name), "pt") as tensors:
            tensor: torch.Tensor = tensors.get_tensor(name).clone()
        if tensor.dtype not in _FLOAT_TYPES:
            raise ValueError(f"the tensor {name} is {tensor.dtype}, which is not implemented")
        if tensor.shape != shape:
            raise ValueError(f"the tensor {name} is {tuple(tensor.shape)}, but config.json implies {shape}")
        return tensor

    def refuse_unused(self) -> None:
        # Old checkpoints store RoPE's frequencies, which follow from the config.
        if unused := [name for name in self._files if not name.endswith("rotary_emb.inv_freq")]:
            raise ValueError(f"the checkpoint has tensors that this model would ignore, such as {unused[0]}")
