"""Whether the GPU's kernels, and then the whole engine on them, give what the reference gives."""

from collections.abc import Iterator
from statistics import pstdev
from typing import Any

import torch

from sglang_repro.inputs.devices import CPU, choose_device, dtype_name
from sglang_repro.runtime.benchmarks.gpu_timings import TINY, Row, Sizes, open_engine, random_prompts
from sglang_repro.runtime.kernels import gpu_kernels
from sglang_repro.runtime.kernels.agreement import require_agreement
from sglang_repro.runtime.kernels.operands import Heads

# Heads, and then the window and whether there are head norms.
CASES = [(Heads(32, 32, 128), 2000, False), (Heads(32, 8, 128), 40, True), (Heads(9, 3, 64), 2000, False)]
# Of the log-probabilities' standard deviation, since random weights make them all much alike.
ENGINE_TOLERANCE = 0.02


def check_kernels(name: str, sizes: Sizes) -> Iterator[Row]:
    is_tiny = sizes == TINY
    for dtype in (torch.float16,) if is_tiny else (torch.float16, torch.bfloat16):
        for heads, window, head_norms in [(Heads(2, 1, 16), 2000, False)] if is_tiny else CASES:
            row: Row = {"kernels": name, "dtype": dtype_name(dtype), "heads": heads, "failure": None}
            settings: dict[str, Any] = {
                "chunks": 3 if is_tiny else 14,
                "window": window,
                "head_norms": head_norms,
                "odd_scoring": head_norms and name == "triton",
            }
            try:
                kernels = gpu_kernels(name, heads, choose_device("auto"), dtype)
                trials = [
                    require_agreement(kernels, heads, seed=n, **settings) for n in range(1 if is_tiny else 6)
                ]
                row["errors"] = {part: max(trial[part] for trial in trials) for part in trials[0]}
            except Exception as error:  # Compilers and drivers raise classes of their own.
                row["failure"] = f"{type(error).__name__}: {error}"
            yield {"name": f"Kernels in {row['dtype']}, {heads}", **row}


def check_engine(kernels: str, sizes: Sizes) -> Iterator[Row]:
    """It samples with graphs and overlap, and the reference then scores those tokens without either."""
    small = sizes if sizes == TINY else sizes._replace(layers=2, heads=4, mlp=512, requests=24, prefix=300)
    prefix, *_ = ends = random_prompts(small.requests, small.prefix)
    prompts = [prefix + end[-3:] for end in ends]
    settings = [
        {"seed": n, "ignore_eos": True, "max_new_tokens": small.outputs + n} for n in range(len(ends))
    ]
    with open_engine(kernels, small, kv_tokens=16384) as engine:
        results = engine.generate(input_ids=prompts, sampling_params=settings, return_logprob=True)
        replayed, warnings = engine.stats().get("graph_passes"), engine.info().warnings
    with open_engine("reference", small, kv_tokens=16384, overlap=False) as engine:
        scored = engine.generate(
            input_ids=[prompt + one["output_ids"] for prompt, one in zip(prompts, results, strict=True)],
            sampling_params={"max_new_tokens": 0},
            return_logprob=True,
            logprob_start_len=len(prompts[0]) - 1,
        )
    actual = [entry[0] for one in results for entry in one["meta_info"]["output_token_logprobs"]]
    expected = [entry[0] for one in scored for entry in one["meta_info"]["input_token_logprobs"][1:]]
    error = max(abs(a - b) for a, b in zip(actual, expected, strict=True)) / pstdev(expected)
    failure = (
        None if error <= ENGINE_TOLERANCE else f"log-probabilities are off by {error:.2g} of their spread"
    )
    yield {"name": "The engine against the reference", "failure": failure, "error": error}
    if kernels == "triton" and choose_device("auto") != CPU:
        yield {
            "name": "CUDA graphs",
            "failure": None if replayed else f"no step was replayed. {' '.join(warnings)}",
        }
