"""vLLM, through its Python engine."""

from collections.abc import Mapping
from ctypes.util import find_library
from pathlib import Path
from typing import Any, ClassVar

from sglang_repro.baselines import recipes
from sglang_repro.baselines.base import Model, own_program
from sglang_repro.baselines.piped import PipedBaseline
from sglang_repro.inputs.machine import usable_cores
from sglang_repro.protocol import Unsupported, require_choice


class Vllm(PipedBaseline):
    honours = (
        *("frequency_penalty", "presence_penalty", "repetition_penalty", "min_p"),
        *("min_new_tokens", "stop_token_ids", "logit_bias", "cache_salt"),
    )
    choices: ClassVar[Mapping[str, str]] = {
        "select": "Prompt log-probabilities, told to read the prefix cache, which by default they bypass.",
        "regex": "Its structured outputs, with llguidance. Its default back end lets the model spell forced "
        "text in more tokens than the tokenizer would, which is more work and changes the answers.",
        "cpu": "Compiled, but eager in float32; blocks of 32; one process, with a thread on each core, and "
        "Intel's OpenMP and tcmalloc preloaded where present. Its default binding idles a core, and bfloat16 "
        "is slower without instructions for it.",
    }

    def __init__(
        self,
        model: Mapping[str, Any],
        wheels: str,
        python: str | None,
        prefix_cache: bool,
        timeout: float,
        dtype: str = "auto",
        quantization: str = "none",
        options: Mapping[str, Any] | None = None,
    ) -> None:
        require_choice("system.build", wheels, ("official", "community"))
        own, weights = own_program(python, "python"), Model(**model, dtype=dtype, quantization=quantization)
        if wheels == "community" and weights.device != "cpu":
            raise ValueError("system.build=community is for the CPU")
        if quantization == "int4":
            raise Unsupported("this adapter makes no 4-bit checkpoint for vLLM")
        interpreter = own or recipes.vllm(wheels, weights.device)
        settings: dict[str, Any] = {
            "model": str(recipes.w8a8(weights.folder) if quantization == "int8" else weights.folder),
            "dtype": weights.dtype,
            "eos_ids": weights.eos_ids,
            "enable_prefix_caching": prefix_cache,
            "generation_config": "vllm",  # Not the checkpoint's own sampling defaults.
            "structured_outputs_config": {"backend": "guidance"},
        }
        if weights.kv_tokens is not None:
            settings["kv_cache_memory_bytes"] = weights.kv_tokens * weights.kv_bytes_per_token
            settings["max_model_len"] = min(weights.config.context_length, weights.kv_tokens - 64)
        if weights.has_vision and not weights.split_images:
            settings["mm_processor_kwargs"] = {"do_image_splitting": False}
        environment = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        if weights.device == "cpu":
            settings |= {"enforce_eager": weights.dtype == "float32", "block_size": 32}
            libraries = _allocator_and_threads(interpreter)
            environment |= {
                "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, usable_cores())),
                "LD_PRELOAD": ":".join(libraries),
            }
        preloaded = [
            Path(library).name for library in environment.get("LD_PRELOAD", "").split(":") if library
        ]
        details = {"build": "own" if own else wheels, "preloaded": preloaded, "kv_tokens": weights.kv_tokens}
        self.start(
            "vllm", interpreter, weights, timeout, settings | dict(options or {}), environment, **details
        )


def _allocator_and_threads(python: Path) -> list[str]:
    found = (find_library("tcmalloc_minimal"), next(python.parents[1].glob("lib/libiomp5.so"), None))
    return [str(library) for library in found if library]
