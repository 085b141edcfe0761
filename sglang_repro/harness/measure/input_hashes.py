"""Hashes of the local files that a config names, so that a resumed sweep can tell if they changed."""

import hashlib
import re
from contextlib import suppress
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from sglang_repro.harness.config import RunConfig
from sglang_repro.results.cells import flattened

MODEL_FILES = (".json", ".jinja", ".txt", ".model", ".safetensors", ".bin", ".gguf")
# Weights take too long to read whole, and training changes them everywhere.
SAMPLES, SAMPLE_BYTES = 256, 2**16


def local_inputs(config: RunConfig) -> dict[str, str]:
    """A hash for each setting that names a model's folder, an adapter's, or a user's class."""
    settings = flattened({name: asdict(config)[name] for name in ("model", "system")})
    named = {name: value for name, value in settings if isinstance(value, str) and value}
    hashes = {value: _hash_of(files) for value in set(named.values()) if (files := _files_of(value))}
    return {name: hashes[value] for name, value in named.items() if value in hashes}


def _files_of(value: str) -> list[Path]:
    with suppress(ImportError, OSError, RuntimeError, ValueError):  # Most settings name nothing.
        folder = Path(value).expanduser()
        if any((folder / name).is_file() for name in ("config.json", "adapter_config.json")):
            return sorted(file for file in folder.iterdir() if file.suffix in MODEL_FILES)
        if (dotted := re.fullmatch(r"(?!sglang_repro\.)([\w.]+)\.\w+", value)) and (
            spec := find_spec(dotted[1])
        ):
            return [Path(spec.origin)] if spec.origin and spec.has_location else []
    return []


def _hash_of(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        digest.update(f"{file.name} {(size := file.stat().st_size)}".encode(errors="replace"))
        with file.open("rb") as stream:
            for start in range(0, size, max(size // SAMPLES, SAMPLE_BYTES)):
                stream.seek(start)
                digest.update(stream.read(SAMPLE_BYTES))
    return digest.hexdigest()[:16]
