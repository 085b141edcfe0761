"""Times the SIMD matrix products against `F.linear`: `python -m sglang_repro.runtime.benchmarks.kernels`.

A pass is every product of every layer, each with weights of its own, so that they stream from memory as
they do in a forward pass. The two sides alternate, and a ratio is the median over the rounds.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.table import Table

from sglang_repro.inputs.devices import QUANTIZATIONS, dtype_name
from sglang_repro.runtime.kernels import NOT_BUILT
from sglang_repro.runtime.kernels.cpu import CpuKernels, runnable_builds

# The layers, and each layer's (outputs, inputs) for q/k/v, the output, gate/up and down.
SHAPES = {
    "smollm2-135m": (30, [(960, 576), (576, 576), (3072, 576), (576, 1536)]),
    "smollm2-360m": (32, [(1600, 960), (960, 960), (5120, 960), (960, 2560)]),
    "smollm2-1.7b-two-layers": (2, [(6144, 2048), (2048, 2048), (16384, 2048), (2048, 8192)]),
    "llama-7b-one-layer": (1, [(12288, 4096), (4096, 4096), (22016, 4096), (4096, 11008)]),
}
# The most by which each kind of product may differ from float32.
ERRORS = {"float32": 1e-4, "bfloat16": 0.03, "int8": 0.15, "int4": 0.7}


def time_pass(product: Callable[..., torch.Tensor], operands: Sequence[tuple[torch.Tensor, Any]]) -> float:
    started = time.perf_counter()
    for x, weight in operands:
        product(x, weight)
    return time.perf_counter() - started


def compare(kernels: CpuKernels, shape: str, dtype: str, row_counts: Sequence[int], rounds: int) -> Table:
    products = dtype_name(kernels.dtype) if kernels.quantization == "none" else kernels.quantization
    layers, matrices = SHAPES[shape]
    weights = [(torch.randn(size) * 0.02).to(getattr(torch, dtype)) for size in matrices * layers]
    packed = [kernels.pack(weight) for weight in weights]
    widened = [weight.float() for weight in weights]
    parameters = sum(weight.numel() for weight in weights)
    weight_bytes = parameters * kernels.weight_bytes(weights[0].dtype)

    title = f"{shape}, {dtype} as {products}, {kernels.instructions}, {torch.get_num_threads()} threads"
    table = Table("Rows", "F.linear, ms", "SIMD, ms", "Speed-up", "Range", "GB/s", "GFLOP/s", title=title)
    for rows in row_counts:
        inputs = [torch.randn(rows, width) for _, width in matrices] * layers
        exact = F.linear(inputs[0], widened[0])
        torch.testing.assert_close(
            kernels.linear(inputs[0], packed[0]), exact, atol=ERRORS[products], rtol=1e-4
        )
        time_torch = partial(time_pass, F.linear, list(zip(inputs, widened, strict=True)))
        time_simd = partial(time_pass, kernels.linear, list(zip(inputs, packed, strict=True)))
        _warm_up, *timings = [(time_torch(), time_simd()) for _ in range(rounds + 1)]
        ratios = [theirs / ours for theirs, ours in timings]
        torch_s, simd_s = (statistics.median(side) for side in zip(*timings, strict=True))
        table.add_row(
            str(rows),
            f"{torch_s * 1e3:.1f}",
            f"{simd_s * 1e3:.1f}",
            f"{statistics.median(ratios):.2f}x",
            f"{min(ratios):.2f}-{max(ratios):.2f}",
            f"{weight_bytes / simd_s / 1e9:.1f}",
            f"{2 * rows * parameters / simd_s / 1e9:.0f}",
        )
    return table


def main(arguments: Sequence[str] | None = None) -> None:
    builds = runnable_builds()
    if not builds:
        raise SystemExit(f"error: {NOT_BUILT}")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="smollm2-135m")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--products", choices=ERRORS, default="float32")
    parser.add_argument("--instructions", choices=builds, default=builds[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4, 8, 16, 64, 256, 1024])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args(arguments)
    if min(options.rounds, *options.rows) < 1:
        parser.error("--rows and --rounds must be at least 1")
    quantization = options.products if options.products in QUANTIZATIONS else "none"
    numbers = torch.bfloat16 if options.products == "bfloat16" else torch.float32
    kernels = CpuKernels(options.instructions, numbers, quantization)
    Console().print(compare(kernels, options.shape, options.dtype, options.rows, options.rounds))


if __name__ == "__main__":
    main()
