"""Hashes of the local files that a run depends on, so that a resumed sweep can tell if they changed."""

import hashlib
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from sglang_repro.harness.config import RunConfig
from sglang_repro.harness.data.workload import Workload
from sglang_repro.inputs.checkpoint import model_files
from sglang_repro.results.cells import flattened

# Weights take too long to read whole, and training changes them everywhere.
SAMPLES, SAMPLE_BYTES = 256, 2**16


def local_inputs(config: RunConfig, workload: Workload) -> dict[str, str]:
    """A hash for each setting that names a model's folder, an adapter's, or a user's class or program."""
    settings = flattened({name: asdict(config)[name] for name in ("model", "system")})
    named = {name: value for name, value in settings if isinstance(value, str) and value}
    hashes = {value: _hash_of_named(value) for value in set(named.values())}
    found = {name: hashes[value] for name, value in named.items()} | {"workload.path": workload.constants}
    return {name: value for name, value in found.items() if value}


def own_modules() -> Iterator[list[str]]:
    """Those imported so far that are neither Python's, nor installed, nor this project's; with hashes."""
    others = sysconfig.get_path("stdlib"), "site-packages", "dist-packages"
    for name, module in sys.modules.copy().items():
        file = getattr(module, "__dict__", {}).get("__file__")  # Asked for it, a lazy one might import.
        is_own = isinstance(file, str) and not any(folder in file for folder in others)
        if is_own and not name.startswith(("sglang_repro", "__")) and (found := module_hash(name)):
            yield [name, found]


def module_hash(name: str) -> str | None:
    """None if it cannot be found, or has no file."""
    with suppress(ImportError, OSError, ValueError):
        if (spec := find_spec(name)) and spec.origin and spec.has_location:
            return _hash_of([Path(spec.origin)])
    return None


def _hash_of_named(value: str) -> str | None:
    with suppress(OSError, RuntimeError, ValueError):  # Most settings name nothing.
        folder = Path(value).expanduser()
        if any((folder / name).is_file() for name in ("config.json", "adapter_config.json")):
            return _hash_of(model_files(folder))
    dotted = re.fullmatch(r"(?!sglang_repro\.)([\w.]+)\.\w+", value)
    return module_hash(dotted[1]) if dotted else None


def _hash_of(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        digest.update(f"{file.name} {(size := file.stat().st_size)}".encode(errors="replace"))
        with file.open("rb") as stream:
            for start in range(0, size, max(size // SAMPLES, SAMPLE_BYTES)):
                stream.seek(start)
                digest.update(stream.read(SAMPLE_BYTES))
    return digest.hexdigest()[:16]
